"""Keeps torch.compile out of the functions that Shoal adds to torch for the whole process.

Otherwise, compiling any model or optimizer would also trace these, and warn about their calls into C++.
torch.compiler.disable would do too, but it imports Dynamo and slows every call.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function, recursive: bool = True) -> _Function:
    callees = _FrameAction.SKIP if recursive else _FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, callees))
    return function
