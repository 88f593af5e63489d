"""Compiling a function and all that it calls as one unit, through Numba's private classes.

Left alone, Numba links each function with its callees, optimises them all and makes machine code,
at every level of calls. The engine is ten levels deep, so that takes three times as long.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numba
from llvmlite import ir
from llvmlite.binding import Linkage
from numba.core import event
from numba.core.codegen import CodeLibrary, JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.cpython import slicing


def _expect_short_loops(module: ir.Module) -> None:
    """Keep LLVM from unrolling loops of unknown length. Most are over just a few states."""
    option = module.add_metadata(["llvm.loop.unroll.runtime.disable"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, option  # LLVM's description of a loop starts with itself
    for function in module.functions:
        for block in function.blocks:
            if block.terminator.opname == "br":
                block.terminator.set_metadata("llvm.loop", loop)


class Callee(JITCodeLibrary):
    """The code of a function that only compiled code calls. It waits to be linked."""

    @property
    def codegen(self) -> Any:
        """Numba would point the machine code at its Python environment, but there is none."""
        return mock.Mock(wraps=self._codegen, set_env=mock.Mock())

    def add_ir_module(self, module: ir.Module) -> None:
        if not numba.config.LOOP_VECTORIZE:
            _expect_short_loops(module)
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """This function with all that it calls, in a form that may be linked more than once."""
        module = self._final_module.clone()
        needed = self._needed()
        for library in needed:
            if isinstance(library, Callee):
                module.link_in(library._final_module, preserve=True)
        for library in needed:
            if not isinstance(library, Callee):
                module.link_in(library._get_module_for_linking(), preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.linkage == Linkage.external:
                function.linkage = Linkage.linkonce_odr
        return module

    def _needed(self) -> dict[CodeLibrary, None]:
        """The libraries that this one calls, directly or not, in a fixed order."""
        needed = dict.fromkeys(self._linking_libraries)
        for library in list(needed):
            if isinstance(library, Callee):
                needed |= library._needed()
        return needed


class Entry(JITCodeLibrary):
    """The code of the function that Python calls."""

    _linking_libraries: list[CodeLibrary]

    def finalize(self) -> None:
        """Link all its callees in one go, or each would bring its own copy of those they share."""
        callees = Callee(self._codegen, "callees")
        callees._linking_libraries = self._linking_libraries
        self._linking_libraries = [callees]
        super().finalize()

    def _optimize_final_module(self) -> None:
        """Its callees are its alone, so LLVM may drop their unused arguments and error codes."""
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class Announcer(event.Listener):
    """Says that a compile has begun, which it has not if Numba finds its cache."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.said = False

    def on_start(self, _: event.Event) -> None:
        if not self.said:
            self.said = True
            print(f"nddekit is compiling {self.what}. This happens only once.", file=sys.stderr)

    def on_end(self, _: event.Event) -> None:
        pass


@contextlib.contextmanager
def as_one_unit(entry: str, what: str, vector_loops: bool = False) -> Iterator[None]:
    """Make machine code only for the function whose qualified name is `entry`.

    The user is told `what` it is. Vector loops are slow to compile, and repay only long rows.

    The unit must use no negative index. Allowing for them would add a tenth to its time, and
    NUMBA_BOUNDSCHECK=1 reports any that it has.
    """
    codegen = cpu_target.target_context.codegen()

    def create_library(name: str, **options: Any) -> CodeLibrary:
        return (Entry if name == entry else Callee)(codegen, name, **options)

    # Numba would compile a function again for each caller whose options differ, as in inlining.
    same_options = mock.Mock()
    same_options.ConfigStack.top_or_none = lambda: ("one unit", vector_loops)

    with (
        global_compiler_lock,
        mock.patch.object(templates, "targetconfig", same_options),
        mock.patch.object(codegen, "create_library", create_library),
        mock.patch.object(numba.config, "LOOP_VECTORIZE", int(vector_loops)),
        mock.patch.object(slicing, "fix_index", lambda builder, index, size: index),
        event.install_listener("numba:compile", Announcer(what)),
    ):
        yield
