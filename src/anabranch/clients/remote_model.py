"""A model whose weights are on a server: its tokenizer, its shape and its defaults."""

import hashlib
from pathlib import Path

from anabranch.model import architecture, identity, sources
from anabranch.model.defaults import Defaults
from anabranch.model.loading import load_tokenizer, restore_defaults
from anabranch.model.model import Model


class ServedModel(Defaults):
    """The `ModelInfo` of a remote model. Given a name, it is made from the model's small files and loads no weights."""

    def __init__(self, model: Model | str | Path) -> None:
        self._source = model
        config = model.network.transformer.config if isinstance(model, Model) else sources.read_config(model)
        self.tokenizer = model.tokenizer if isinstance(model, Model) else load_tokenizer(model)
        super().__init__(has_tags=bool(self.tokenizer.grammar.tags), is_recurrent=architecture.is_recurrent(config))
        if isinstance(model, Model):
            self.prompt, self.sampling, self.examples = model.prompt, model.sampling, model.examples
        else:
            restore_defaults(self, model)
        self.context = architecture.context_length(config)
        self.rows: int = config.get_text_config().vocab_size
        """The number of rows in the embedding, which may exceed the number of tokens."""
        self.served_as = ""
        """What the servers say that they are, once they have been asked."""

    def identity(self) -> dict[str, str]:
        """Like `Model.identity`. A server cannot digest its weights, so the local ones or the Hub id stand in."""
        server = {"server": self.served_as}
        if isinstance(self._source, Model):
            return self._source.identity() | server
        source = sources.locate(self._source)
        weights = identity.weight_files_digest(source) if Path(source).is_dir() else source
        return {"weights": weights} | identity.identity_without_weights(source) | server

    def fingerprint(self) -> str:
        """The digest in the earliest folders, which covers only a sample of each file. It must not change."""
        if isinstance(self._source, Model):
            return f"{self._source.fingerprint()} on {self.served_as}"
        source = sources.locate(self._source)
        digest = hashlib.blake2b(b"" if Path(source).is_dir() else source.encode(), digest_size=8)
        for path in sorted(Path(source).glob("*.safetensors")):
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for place in range(0, size, size // 997 + 1):
                    file.seek(place)
                    digest.update(file.read(16))
        return f"{digest.hexdigest()} on {self.served_as}"
