"""How the ranks agree on their nodes. If they did not, samples would be repeated and lost."""

import itertools
import shutil
import threading

import pytest
import torch.distributed as dist

import ingest
from ingest.delivery import nodes
from ingest.delivery.rank import launcher_nodes
from ingest.storage.cache import note
from tests.delivery.ranks import job, process_group, rank_loader
from tests.support import NUMBERS, config_for, write_marked

FRAMES = 16 * 12
TORCHRUN = {"WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    root = write_marked(tmp_path_factory.mktemp("nodes") / "d", [12] * 16, cameras=())
    return config_for(root, NUMBERS, passes=1, batch_size=4)


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


@pytest.fixture
def srun(monkeypatch):
    for name, value in SRUN.items():
        monkeypatch.setenv(name, value)


def frames(batches):
    pairs = (
        zip(b["episode_index"].tolist(), b["frame_index"].tolist(), strict=True) for b in batches
    )
    return list(itertools.chain.from_iterable(pairs))


def one_pass(loaders, before=()):
    """Asserts that the epoch has each frame once. Returns each rank's set of frames."""
    found = [frames(loader) for loader in loaders]
    together = [*before, *itertools.chain(*found)]
    assert len(together) == len(set(together)) == FRAMES
    return [set(own) for own in found]


def shards(loaders):
    (count,) = {loader.state_dict()["mix"]["shards"] for loader in loaders}
    return count


def holding(folder):
    return note.describe_cache(str(folder))[1]


def test_a_node_is_a_cache_folder_and_gets_its_frames_with_any_ranks(config, a, b):
    with job(config, [a, b, b, a]) as loaders:
        state = loaders[0].state_dict()  # It has not decided anything.
        assert [len(loader) for loader in loaders] == [12] * 4
        first, second = one_pass(loaders), one_pass(loaders)
        assert shards(loaders) == 2 and first[0] | first[3] == second[0] | second[3]
    with job(config, [b, a], state) as loaders:
        assert one_pass(loaders)[1] == first[0] | first[3] and shards(loaders) == 2


def test_validation_and_runs_on_one_node_leave_the_note_alone(config, a, b, tmp_path):
    with job(config, [a, b]) as loaders:
        one_pass(loaders)
    with job(config.replace({"loader.shards": 4}), [b, b]) as loaders:
        one_pass(loaders)
    held_out = config.replace({"mixture.validation_fraction": 0.25})
    with job(held_out, [tmp_path / "c", b, tmp_path / "d"], split="validation") as loaders:
        assert sum(len(frames(loader)) for loader in loaders) == FRAMES / 4
    ingest.clear_cache(config.replace({"loader.cache_dir": str(b)}))
    assert holding(b) == ((0.5, 1, 1),) and holding(tmp_path / "c") == ()


@pytest.mark.parametrize("fault", ["cloned", "no folder", "", "[[0", "[[0,NaN,1]]", "[[1,1,1]]"])
def test_a_bad_note_is_harmless(config, a, b, fault):
    note.write_holding(str(a), ((0.5, 1, 1),))
    shutil.copytree(a, b)
    if fault == "no folder":
        shutil.rmtree(b)
        b.touch()
    elif fault != "cloned":
        next(b.glob("*.json")).write_text(fault)
    with job(config, [a, b]) as loaders:
        one_pass(loaders)
        assert shards(loaders) == 2 and holding(a) == ((0.5, 1, 1),)


def test_only_a_network_folder_is_the_same_on_two_machines(a, b, tmp_path, monkeypatch):
    def identity(folder, machine):
        monkeypatch.setattr(note, "_BOOT_ID", boot_id := tmp_path / "boot_id")
        boot_id.write_text(machine)
        return note.describe_cache(str(folder))[0]

    assert identity(a, "one") == identity(a, "one") != identity(a, "two")
    monkeypatch.setattr(note, "may_be_shared", lambda _: True)
    assert identity(a, "one") == identity(a, "two") != identity(shutil.copytree(a, b), "two")


def test_a_rank_that_is_late_is_waited_for(config, a, b, monkeypatch):
    with process_group(2), monkeypatch.context() as patch:
        patch.setattr(nodes, "_WAIT_S", 60)
        loaders = [rank_loader(config, [a, b], 0)]
        late = threading.Timer(0.2, lambda: loaders.append(rank_loader(config, [a, b], 1)))
        late.start()
        next(iter(loaders[0]))
        late.join()
        one_pass(loaders)
        assert shards(loaders) == 2


def test_after_a_peek_that_could_not_wait_all_go_by_the_launcher(config, a, b, srun, caplog):
    caches = [a, b, a, b]
    with process_group(4):
        next(iter(first := rank_loader(config, caches, 0)))
        assert "Some ranks have not made their loader" in caplog.text
        found = one_pass([first, *(rank_loader(config, caches, rank) for rank in (1, 2, 3))])
    assert len({episode for episode, _ in found[0] | found[1]}) == 8


@pytest.mark.parametrize("peeks", [False, True])
def test_loaders_that_are_older_than_the_process_group(config, a, b, peeks, monkeypatch):
    monkeypatch.setattr(nodes, "_settled_alone", set())
    loaders = [rank_loader(config, [a, b], rank) for rank in range(2)]
    if peeks:
        next(iter(loaders[0]))
    of_rank_0 = nodes._settled_alone
    with process_group(2), monkeypatch.context() as patch:
        patch.setattr(nodes, "_WAIT_S", 60)
        if peeks:  # A second loader must not make rank 1 think that rank 0 will follow an answer.
            with patch.context() as as_rank_0:
                as_rank_0.setattr(nodes, "_settled_alone", of_rank_0)
                rank_loader(config, [a, b], 0)
        other = threading.Thread(target=lambda: next(iter(loaders[1])))
        other.start()
        next(iter(loaders[0]))
        other.join()
        one_pass(loaders)
        assert loaders[1].state_dict()["loader"]["ranks"] == [0, 1]
        assert shards(loaders) == (1 if peeks else 2)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_restart_on_the_same_store_with_the_nodes_swapped(config, a, b, has_checkpoint):
    store = dist.HashStore()
    with job(config, [a, b], store=store) as loaders:
        taken = [batch for loader in loaders for batch in itertools.islice(loader, 3)]
        state = loaders[0].state_dict() if has_checkpoint else None
    with job(config, [b, a], state, store) as loaders:
        found = one_pass(loaders, frames(taken) if has_checkpoint else ())
    assert holding(a) == ((0, 0.5, 1),)
    if has_checkpoint:
        assert len({episode for episode, _ in {*frames(taken[:3]), *found[1]}}) == 8


def test_without_a_store_each_rank_resumes_its_own_state(config, a, b, srun, monkeypatch):
    caches = [a, a, b, b]
    loaders = [rank_loader(config, caches, rank) for rank in range(4)]
    taken = frames(batch for loader in loaders for batch in itertools.islice(loader, 3))
    states = [loader.state_dict() for loader in loaders]
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "4")
    loaders = [rank_loader(config, caches, rank, states[rank]) for rank in range(4)]
    one_pass(loaders, taken)
    assert shards(loaders) == 2


@pytest.mark.parametrize("steps", [0, 3, 16])
def test_a_peek_before_the_first_step_leaves_all_ranks_the_same_state(config, a, b, steps):
    with job(config, [a, b, b]) as loaders:
        taken = [batch for loader in loaders for batch in itertools.islice(loader, steps)]
        state = loaders[0].state_dict() if steps else None
    with job(config, [b, a], state) as loaders:
        next(iter(loaders[0]))
        states = [loader.state_dict() for loader in loaders]
    assert states[0] == states[1]
    with process_group(2):
        loaders = [rank_loader(config, [b, a], rank, states[rank]) for rank in range(2)]
        one_pass(loaders, frames(taken) if steps < 16 else ())


def test_a_rank_that_has_not_begun_resumes_with_the_shards_of_one_that_has(config, a, b):
    with job(config, [a, b]) as loaders:
        taken = frames([next(batches := iter(loaders[0]))])
        states = [loader.state_dict() for loader in loaders]
        batches.close()
    with process_group(2):
        one_pass([rank_loader(config, [a, b], rank, states[rank]) for rank in range(2)], taken)


@pytest.mark.parametrize("whole", [[0], [3], [1, 2, 3]])
def test_ranks_agree_if_some_load_all_ranks_progress_and_others_their_own(
    config, a, b, srun, monkeypatch, whole
):
    monkeypatch.setattr(nodes, "_WAIT_S", 0.01)
    caches = [a, a, b, b]
    loaders = [rank_loader(config, caches, rank) for rank in range(4)]
    taken = frames(batch for loader in loaders for batch in itertools.islice(loader, 3))
    own = [loader.state_dict() for loader in loaders]
    assert shards(loaders) == 2 and own[0]["loader"]["ranks"] == [0]
    states = [ingest.merge_states(own) if rank in whole else own[rank] for rank in range(4)]
    with process_group(4):  # The caches are swapped, which whole states alone would follow.
        one_pass([rank_loader(config, caches[::-1], r, states[r]) for r in range(4)], taken)


def test_a_rank_does_not_guess_if_the_store_has_gone(config, a, b, monkeypatch):
    def gone(*_):
        raise dist.DistNetworkError

    with process_group(2):
        loader = rank_loader(config, [a, b], 1)
        monkeypatch.setattr(nodes.NodeAgreement, "_look", gone)
        with pytest.raises(ingest.LostWorkerError, match="cannot learn which samples"):
            next(iter(loader))


@pytest.mark.parametrize(
    ("variables", "world_size", "expected"),
    [
        (TORCHRUN, 4, [(0, 1), (2, 3)]),
        (TORCHRUN | SRUN | {"GROUP_WORLD_SIZE": "1"}, 4, []),
        (TORCHRUN, 2, []),  # The loader's ranks are not the launcher's.
        (SRUN | {"SLURM_STEP_NUM_NODES": "3"}, 4, [(0, 1), (2,), (3,)]),
        (SRUN | {"SLURM_DISTRIBUTION": "cyclic"}, 4, [(0, 2), (1, 3)]),
        ({"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}, 4, []),
    ],
)
def test_the_launchers_nodes(variables, world_size, expected):
    assert launcher_nodes(variables, world_size) == expected
