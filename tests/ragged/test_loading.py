"""Collation and the batch sampler."""

import dataclasses
import functools
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

import gapless as gl
from gapless.ragged import sampler as sampler_module
from gapless.torch_private import default_collate_fn_map

Pair = namedtuple("Pair", "tokens label")


@dataclasses.dataclass(frozen=True)
class Example:
    tokens: torch.Tensor
    extra: dict


def test_containers_are_collated_field_by_field():
    examples = [
        Example(
            torch.arange(n), OrderedDict(pair=Pair(list(range(n)), n), name=f"e{n}", audio=np.ones((n, 2)), none=None)
        )
        for n in (2, 0, 3)
    ]
    batch = gl.collate(examples)
    assert isinstance(batch, Example) and isinstance(batch.extra, OrderedDict)
    assert batch.tokens.tolist() == batch.extra["pair"].tokens.tolist() == [[0, 1], [], [0, 1, 2]]
    assert batch.extra["pair"].tokens.dtype == torch.int64 and batch.extra["audio"].shape == (3, 3, 2)
    assert type(batch.extra["pair"].label) is torch.Tensor and batch.extra["pair"].label.tolist() == [2, 0, 3]
    assert batch.extra["name"] == ["e2", "e0", "e3"] and batch.extra["none"] == [None] * 3


def test_equal_lengths_stay_ragged_unless_a_field_is_named():
    examples = [{"image": torch.zeros(3, 4, 4), "box": torch.zeros(4), "words": ["a", "b"][:n]} for n in (1, 2)]
    assert isinstance(gl.collate(examples)["box"], gl.RaggedTensor)
    batch = gl.collate(examples, stack=["box"], ragged_dims={"image": (1, 2)})
    assert type(batch["box"]) is torch.Tensor and batch["image"].lengths().tolist() == [[4, 4]] * 2
    assert batch["words"] == [["a"], ["a", "b"]]
    images, labels = gl.collate([[torch.zeros(3, n), torch.tensor(n)] for n in (1, 2)], ragged_dims=1)
    assert images.values().shape == (3, 3) and labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([], {}, "no examples"),
        ([{"a": 1}, {"b": 1}], {}, "example 1 has the fields"),
        ([{"a": 1}, 5], {}, "example 1 is a int"),
        ([{"a": (torch.zeros(1),)}, {"a": (torch.zeros(1, 1),)}], {}, "field a.0: .*item 1"),
        ([(torch.zeros(1),), (torch.zeros(2),)], {"stack": [0]}, r"item 1 has shape \(2,\)"),
        ([{"a": 1}], {"stack": ["b"]}, "no such field"),
    ],
)
def test_bad_examples_name_the_field_and_the_item(examples, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gl.collate(examples, **options)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_workers_deliver_ragged_batches(start):
    dataset = [(torch.arange(n), n) for n in range(12)]
    sampler = gl.TokenBatchSampler(range(12), max_tokens=20)
    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": start}
    batches = list(DataLoader(dataset, batch_sampler=sampler, collate_fn=functools.partial(gl.collate), **options))
    assert [labels.tolist() for _, labels in batches] == list(sampler)
    assert all(tokens.tolist() == [list(range(n)) for n in labels] for tokens, labels in batches)


def test_register_collate_packs_only_what_could_not_be_stacked(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, default_collate_fn_map[torch.Tensor])
    examples = [{"tokens": torch.ones(n), "fixed": np.ones(2)} for n in (1, 3)]
    with pytest.raises(RuntimeError):
        default_collate(examples)
    gl.register_collate()
    gl.register_collate()
    (batch,) = DataLoader(examples, batch_size=2, num_workers=1, multiprocessing_context="fork")
    assert batch["tokens"].lengths().tolist() == [1, 3] and type(batch["fixed"]) is torch.Tensor


def batches_by_rank(sizes, budget, ranks, **options):
    with pytest.MonkeyPatch.context() as patch:
        found = []
        for rank in range(ranks):
            patch.setattr(sampler_module, "_ranks", lambda rank=rank: (rank, ranks))
            sampler = gl.TokenBatchSampler(sizes, budget, **options)
            found.append(list(sampler))
            assert len(sampler) == len(found[-1])
        return found


@given(st.lists(st.integers(0, 20), min_size=8, max_size=200), st.integers(40, 100), st.integers(1, 4), st.booleans())
def test_ranks_get_equal_steps_within_the_budget_and_lose_no_example(sizes, budget, ranks, shuffle):
    by_rank = batches_by_rank(sizes, budget, ranks, shuffle=shuffle)
    assert sorted(i for batches in by_rank for batch in batches for i in batch) == list(range(len(sizes)))
    steps = list(zip(*by_rank, strict=True))
    loads = [[sum(sizes[i] for i in batch) for batch in step] for step in steps]
    assert all(batch for step in steps for batch in step) and max(map(max, loads)) <= budget
    assert all(min(step) > budget - 20 for step in loads[: -1 - ranks])


def test_the_order_follows_seed_and_epoch_and_resumes():
    def make(**options):
        return gl.TokenBatchSampler([3, 1, 4, 1, 5, 9, 2, 6] * 4, 12, **options)

    sampler, first = make(), list(make())
    assert list(sampler) == first != list(make(seed=1))
    assert [i for batch in make(shuffle=False) for i in batch] == list(range(32))
    sampler.set_epoch(1)
    second, running = list(sampler), iter(sampler)
    assert second != first and [next(running), next(running)] == second[:2]
    resumed = make()
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(1)
    assert list(resumed) == second[2:] and list(resumed) == second
    with pytest.raises(ValueError, match="seed=0"):
        make(seed=1).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize(
    ("sizes", "budget", "ranks", "message"),
    [
        ([3, 9], 8, 1, "example 1 has 9 tokens"),
        ([3, -1], 8, 1, "example 1"),
        ([1.5], 8, 1, "integer"),
        ([1], 0, 1, "at least 1"),
        ([1], 8, 2, "fewer ranks"),
    ],
)
def test_a_sampler_refuses_what_it_cannot_batch(sizes, budget, ranks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        batches_by_rank(sizes, budget, ranks)
