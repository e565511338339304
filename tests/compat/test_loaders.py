"""The private parts of loaders and of Hugging Face's streams do what the data layer relies on."""

import time

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from framework.compat import loaders
from tests.processes import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|This DataLoader will create)")
with_each_loader = pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])


class Posing(IterableDataset):
    def __iter__(self):
        loaders.pose_as_only_worker("stream", 7)
        info = get_worker_info()
        yield [info.id, info.num_workers, info.seed, info.dataset]


@with_each_loader
def test_each_worker_can_pose_as_the_only_one(loader_class):
    (seen,) = on_ranks(1, lambda: list(loader_class(Posing(), batch_size=None, num_workers=2)))
    assert seen == [[0, 1, 7, "stream"]] * 2


@with_each_loader
def test_a_dead_worker_raises_only_while_it_is_watched(loader_class):
    def main():
        iterator = iter(loader_class(range(100), num_workers=3))
        first, second, third = loaders.worker_processes(iterator)
        loaders.unwatch_workers(iterator)
        first.kill()
        first.join()
        loaders.watch_workers(iterator)
        with pytest.raises(RuntimeError, match=f"pid {second.pid}"):
            second.kill()
            time.sleep(30)
        loaders.unwatch_workers(iterator)
        loaders.shut_down_workers(iterator)
        third.join(30)
        assert not third.is_alive()

    on_ranks(1, main)


def test_a_hugging_face_stream_shows_its_split_and_its_shuffle_buffer():
    datasets = pytest.importorskip("datasets")
    from datasets.distributed import split_dataset_by_node

    plain = datasets.Dataset.from_dict({"x": range(4)}).to_iterable_dataset()
    assert not loaders.is_split_by_node(plain)
    assert loaders.is_split_by_node(split_dataset_by_node(plain, 0, 2))
    shuffled = plain.shuffle(0, buffer_size=2)
    assert not loaders.has_shuffle_buffer(plain.map(dict))
    assert loaders.has_shuffle_buffer(shuffled.map(dict))
    assert loaders.has_shuffle_buffer(datasets.concatenate_datasets([plain, shuffled]))
