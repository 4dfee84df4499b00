"""Turn a torch.compile failure into a few-line repro and name the stage to blame."""

__version__ = "0.1.0"
