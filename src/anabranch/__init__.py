"""Train, evaluate and serve language models that reason in parallel branches.

`__init__.pyi` lists the public names. Each is imported on first use, so that the command starts without loading torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
