"""Remember the calls that have come, and say how closely their repeats must be watched.

A *signature* is a distinct call of PyTorch's forward or backward operator. The signatures of one
input size, weight size and dtype share a `ShapeHistory`. Once it is clear that seer leaves all
callers of a signature to PyTorch, its repeats are *skipped*: they stay out of Python.
"""

import itertools
import weakref
from collections.abc import Hashable

from torch import Tensor

from seer.core.torch_private import newest_node_number
from seer.torch import ownership
from seer.torch.calls import ConvCall
from seer.torch.ownership import ModuleTag
from seer.torch.passes import ExecutionRoute
from seer.torch.selector import EngineSelector

UNEXAMINED_REPEATS = 256
"""At most this many repeats of a call pass before one is examined in full again.

One more is a prime, so that layers which take turns are all examined in the end.
"""
MAX_SIGNATURES = 30_000

_PATIENCE = 256
"""How many calls of a shape to wait for a layer that has not run yet, or for a timing."""
_MAX_FORWARDS = 1 << 15
_numbers = itertools.count(1)

_TagReference = weakref.ref[ModuleTag] | None


class ShapeHistory:
    """What has happened to the forward and backward calls of one shape."""

    def __init__(self) -> None:
        self.routes = weakref.WeakSet[ExecutionRoute]()
        self.signatures = weakref.WeakSet["Signature"]()
        self.has_backward = False
        self.quiet_calls = 0
        """The calls since the last new signature or route."""
        self.is_remembered = False
        """Whether the extension may be running some layer's calls without asking."""
        self.tags_by_source: dict[int, weakref.ref[ModuleTag]] = {}
        """For such forward calls, the tag that their backward gets, by the id of the source."""

    def start_over(self) -> bool:
        """Have the next calls examined in full. Return whether any stayed out of Python."""
        was_skipped = self.is_remembered
        self.quiet_calls, self.is_remembered = 0, False
        for signature in self.signatures:
            was_skipped |= signature.skips > 0
            signature.skips = signature.countdown = 0
        return was_skipped


class Signature:
    """A distinct call. `skips` and `countdown` say what happens to its next repeats."""

    def __init__(self, call: ConvCall, shape: ShapeHistory) -> None:
        self.call = call
        self.shape = shape
        self.number = next(_numbers)
        self.is_forward = call.passes == ("fwd",)
        self.has_owner = False
        """Whether it has ever come from a module that seer covers."""
        self.skips = 0
        """How many repeats go straight to PyTorch."""
        self.countdown = 0
        """How many repeats run on their caller's known route, with no other bookkeeping."""
        self.is_settled = False
        """Whether seer runs some of its calls, and no choice is going to be made again."""
        self.callers = weakref.WeakKeyDictionary[EngineSelector, weakref.WeakSet[ModuleTag]]()
        """For each selector, the layers that have made this call."""

    @property
    def has_met_all_layers(self) -> bool:
        """Whether as many calls have passed without a new layer as its shape's layers make."""
        shape = self.shape
        return self.is_settled and shape.has_backward and shape.quiet_calls >= len(shape.routes)

    def caller(self, selector: EngineSelector) -> ModuleTag | None:
        """Return a selector's layer that has made this call, or else another of its shape."""
        alike = self, *self.shape.signatures
        return next((tag for item in alike for tag in item.callers.get(selector, ())), None)

    def schedule(self) -> None:
        """Set `skips` and `countdown`, after a call has been examined in full."""
        shape, self.skips, self.countdown = self.shape, 0, 0
        # A forward call must be seen if seer runs its backward, which needs its tag.
        routes = [route for route in shape.routes if self.is_forward or route.call == self.call]
        is_patient = shape.quiet_calls < _PATIENCE
        is_provisional = any(route.is_provisional for route in routes)
        uses_seer = any(route.uses_seer for route in routes)
        self.is_settled = uses_seer and not is_provisional
        if is_patient and is_provisional:
            return
        if uses_seer:
            self.countdown = UNEXAMINED_REPEATS
        elif shape.quiet_calls < len(shape.routes) or (
            is_patient and self._expects_another_caller()
        ):
            self.countdown = min(shape.quiet_calls // 2, UNEXAMINED_REPEATS)
        else:
            self.skips = UNEXAMINED_REPEATS

    def _expects_another_caller(self) -> bool:
        return (
            not all(signature.has_owner for signature in list(self.shape.signatures))
            or (self.call.may_have_backward and not self.shape.has_backward)
            or ownership.has_silent_layer(self.call.weight_size)
        )


class History:
    """The signatures of the process, and the tags of its latest forward calls."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Signature] = {}
        self.by_number: dict[int, Signature] = {}
        self.is_fresh = True
        """Whether no call has been examined since `start_over`."""
        self._shapes: dict[Hashable, ShapeHistory] = {}
        self._forwards: dict[tuple[ShapeHistory, int], dict[int, _TagReference]] = {}

    @property
    def is_full(self) -> bool:
        return len(self.by_key) >= MAX_SIGNATURES

    def drop_signatures(self) -> None:
        self.by_key, self.by_number, self._shapes = {}, {}, {}

    def add(self, key: Hashable, call: ConvCall) -> Signature:
        shape_key = call.device, call.input_size, call.weight_size, call.parameters, call.dtype
        shape = self._shapes.setdefault(shape_key, ShapeHistory())
        signature = self.by_key[key] = Signature(call, shape)
        self.by_number[signature.number] = signature
        shape.signatures.add(signature)
        shape.has_backward |= not signature.is_forward
        return signature

    def start_over(self) -> None:
        if not self.is_fresh:
            self.is_fresh = True
            for shape in self._shapes.values():
                shape.start_over()

    def note_forward(self, shape: ShapeHistory, w: Tensor, tag: ModuleTag | None) -> None:
        """Keep a forward call's tag under its autograd node, which PyTorch has just created.

        One node serves a whole compiled graph, and threads number their nodes alike, so the
        weight's address tells such calls apart.
        """
        forwards = self._forwards
        tags = forwards.setdefault((shape, newest_node_number()), {})
        if len(tags) >= _MAX_FORWARDS:
            tags.clear()
        tags[w.data_ptr()] = tag.ref if tag else None
        if len(forwards) > _MAX_FORWARDS:
            self._forwards = dict(list(forwards.items())[_MAX_FORWARDS // 2 :])

    def tag_of_node(
        self, shape: ShapeHistory, node: int, w: Tensor, default: ModuleTag | None = None
    ) -> ModuleTag | None:
        """Return the tag of the forward call whose backward is running."""
        if not (tags := self._forwards.get((shape, node))):
            return default
        # A weight that was offloaded or recomputed comes back at another address.
        ref = tags.get(w.data_ptr(), default.ref if default else next(iter(tags.values())))
        return ref() if ref else None
