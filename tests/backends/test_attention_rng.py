"""Which CPU tensors a Graph may use and still be replayed as a CUDA graph."""

import pytest
import torch

from autofuse._backends.attention_rng import has_others_on_cpu
from autofuse._graph.graph import GETITEM, Node, Ref, TensorSpec

FIELD = TensorSpec((2, 2, 8, 8), (128, 64, 8, 1), torch.float32, "cuda")
STATE = TensorSpec((), (), torch.int64, "cpu")
U = Ref(0)
pytestmark = pytest.mark.torch_has("nn.functional.scaled_dot_product_attention")


def backward(state, dropout):
    arguments = (U, U, U, U, None, U, U, state, state, dropout, (True, True, True, False))
    op = "aten._scaled_dot_product_efficient_attention_backward.default"
    return Node(op, arguments, {}, (FIELD, FIELD, FIELD, None))


def test_a_state_may_be_saved_but_not_computed_with():
    op = "aten._scaled_dot_product_efficient_attention.default"
    forward = Node(op, (U, U, U, None, True, 0.1), {}, (FIELD, FIELD, STATE, STATE))
    nodes = [forward, Node(GETITEM, (Ref(1), 2), {}, STATE)]
    assert not has_others_on_cpu([FIELD], nodes, [Ref(2)])
    product = Node("aten.mul.Tensor", (U, Ref(2)), {}, FIELD)
    assert has_others_on_cpu([FIELD], [*nodes, product], [Ref(3)])


def test_a_result_that_nothing_reads_may_be_anywhere():
    other = Node("aten._scaled_dot_product_flash_attention.default", (U, U, U), {}, (FIELD, STATE))
    nodes = [other, Node(GETITEM, (Ref(1), 1), {}, STATE)]
    assert not has_others_on_cpu([FIELD], nodes, [])
    assert has_others_on_cpu([FIELD], nodes, [Ref(2)])


def test_an_input_on_the_cpu_has_to_be_a_state():
    assert not has_others_on_cpu([FIELD, STATE], [backward(Ref(1), 0.1)], [])
    assert has_others_on_cpu([FIELD, STATE], [Node("aten.neg.default", (U,), {}, FIELD)], [])


@pytest.mark.parametrize(("dropout", "is_refused"), [(0.0, False), (0.1, True)])
def test_a_made_up_state_does_only_without_dropout(dropout, is_refused):
    nodes = [Node("aten.full.default", ((), 0), {}, STATE), backward(Ref(1), dropout)]
    assert has_others_on_cpu([FIELD], nodes, []) is is_refused
