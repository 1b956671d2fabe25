"""Data sets on the Hugging Face Hub, read through `datasets`."""

from collections.abc import Iterator, Sequence

from anabranch.core.progress import log
from anabranch.core.settings import suggest
from anabranch.data.names import HubSet
from anabranch.data.row import Row
from anabranch.errors import AnabranchError


def read_hub(hub: HubSet, splits: Sequence[str], *, strict: bool, stream: bool, advice: str) -> Iterator[Row]:
    """Read the first of `splits` that the data set has or, unless `strict`, its only one."""
    try:
        import datasets

        loaded = datasets.load_dataset(hub.id, hub.config, data_files=hub.files, streaming=stream)
        split = next((wanted for wanted in splits if wanted in loaded), None)
        if split is None:
            if strict or len(loaded) != 1:
                raise AnabranchError(
                    f"{hub.id} has no split '{splits[0]}'; name one after an @. {suggest(splits[0], map(str, loaded))}"
                )
            [split] = loaded
        log.info(f"Reading {hub.id}@{split} from the Hub.")
        for number, values in enumerate(loaded[split], 1):
            yield Row(dict(values), f"{hub.id}@{split}, row {number}")
    except AnabranchError:
        raise
    # `datasets` lets through the errors of its HTTP client, file systems and parsers, which share no base.
    except Exception as error:
        raise AnabranchError(f"Could not read {hub.id} from the Hub: {error}\n{advice}") from error
