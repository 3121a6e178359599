"""Importing this makes sure that the native module is there, and was built for the installed torch."""

import _shoal_installation
import torch

_shoal_installation.check_build(torch.__version__)
