"""Exchange with PyTorch's own tensors on an NVIDIA card."""

import numpy as np
import pytest
import torch

from ds4run import ops
from tests.kernels.cases import FLOAT_ERROR
from tests.support import targets
from tests.support.references import reference_experts, reference_route
from tests.support.rig import relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA here")


@pytest.fixture(autouse=True)
def cuda():
    torch.manual_seed(0)
    with targets.available("cuda"):
        yield


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_layer_on_cuda_tensors(tokens):
    x, logits = torch.randn(tokens, 40).bfloat16(), torch.randn(tokens, 3).half()
    joint, down = torch.randn(3, 48, 40).half(), torch.randn(3, 40, 24)
    ids, weights = map(torch.from_dlpack, ops.route(logits.cuda(), 2))
    out = ops.fused_moe(x.cuda(), *joint.cuda().chunk(2, dim=1), down.cuda(), ids, weights)

    x, logits, joint, down = (each.double().numpy() for each in (x, logits, joint, down))
    expected = reference_experts(x, *reference_route(logits, 2), *np.split(joint, 2, 1), down)
    assert relative_error(torch.from_dlpack(out).cpu().numpy(), expected) < FLOAT_ERROR


def test_cuda_results_are_shared_and_follow_pytorchs_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        products = torch.zeros(3, 2, 8, device="cuda")
        torch.cuda._sleep(50_000_000)  # cycles, in which a kernel out of order would read zeros
        products += 1
        result = ops.moe_sum(products)
        torch.from_dlpack(result).add_(5)
        torch.cuda.current_stream().synchronize()
    assert (result.numpy() == 7).all()
