"""Writing to a bucket, through s3fs and moto, and to a file system that is no object store."""

import gc
import io
import itertools
import tracemalloc
import uuid

import fsspec
import numpy as np
import pytest
import s3fs
import safetensors.numpy
import torch
from fsspec.implementations.memory import MemoryFileSystem

import fluximport as fx
from fluximport.formats.safetensors_writer import write_safetensors, write_safetensors_shards
from fluximport.formats.torch_writer import write_torch_zip
from fluximport.storage.output import OutputKind, resolve_output
from fluximport.tensors import constant
from tests.support import assert_same_trees, normal

OLD, NEW = {"fc": {"kernel": normal(2, 3)}}, {"head": {"kernel": normal(3, 2)}}


@pytest.fixture
def memory():
    yield (url := f"memory://{uuid.uuid4().hex}")
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(params=["s3", "memory"])
def url(request):
    store = request.getfixturevalue(request.param)
    return getattr(store, "url", store)


def stored(url):
    system, root = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return {path.removeprefix(root + "/"): system.cat_file(path) for path in system.find(root)}


def put(url, data=b"mine"):
    fsspec.url_to_fs(url)[0].pipe_file(url, data)


def filled(value, names="abc"):
    return fx.open_checkpoint({name: np.full(2, value, np.float32) for name in names})


def test_every_kind_of_file_is_written_and_replaced(url):
    for tree in (OLD, NEW):
        fx.save_params(tree, f"{url}/new/../p.safetensors")
        fx.write_latent(f"{url}/a[1].latent", normal(4))
        (trace := fx.Trace({"x": normal(2)})).save(f"{url}/t.safetensors")
        write_torch_zip(f"{url}/m.pt", filled(3))
    files = stored(url)
    assert sorted(files) == ["a[1].latent", "m.pt", "p.safetensors", "t.safetensors"]
    assert_same_trees(safetensors.numpy.load(files["p.safetensors"]), {"head/kernel": normal(3, 2)})
    assert torch.load(io.BytesIO(files["m.pt"]))["c"].tolist() == [3, 3]
    assert_same_trees(dict(fx.Trace.load(f"{url}/t.safetensors")), dict(trace))
    np.testing.assert_array_equal(fx.read_latent(f"{url}/a[1].latent"), normal(4))


def test_an_orbax_folder_is_saved_again_beside_other_files(url):
    fx.save_params(OLD, f"{url}/run")
    first = stored(url)
    put(f"{url}/run/config.json")
    fx.save_params(NEW, f"{url}/run/")
    assert_same_trees(fx.load_params(f"{url}/run"), NEW)
    second = stored(url)
    assert second["run/config.json"] == b"mine"
    assert not any(("/d/" in name and name in first) or "/." in name for name in second)


def test_other_files_are_refused(url):
    put(f"{url}/project/notes.safetensors")
    write_safetensors(f"{url}/source.safetensors", filled(1))
    before = stored(url)
    for path in ("project", "project/notes.safetensors", "source.safetensors"):
        with pytest.raises(fx.CheckpointError, match=r"[Cc]hoose"):
            fx.save_params(NEW, f"{url}/{path}")
    plan = fx.plan_import(f"{url}/source.safetensors", [fx.param("*")])
    with plan, pytest.raises(fx.CheckpointError, match="being read"):
        plan.save(resolve_output(f"{url}//project/../source.safetensors").forced())
    assert stored(url) == before


@pytest.mark.parametrize("name", ["p.safetensors", "orbax"])
def test_storage_options_reach_the_file_system(s3, monkeypatch, name):
    def recording(self, *arguments, **options):
        keys.add(options.get("key"))
        plain(self, *arguments, **options)

    keys, plain = set(), s3fs.S3FileSystem.__init__
    monkeypatch.setattr(s3fs.S3FileSystem, "__init__", recording)
    for tree in (OLD, NEW):
        fx.save_params(tree, f"{s3.url}/{name}", storage_options=s3.options)
    assert_same_trees(fx.load_params(f"{s3.url}/{name}", storage_options=s3.options), NEW)
    assert keys == {"testing"}


def test_a_mistyped_bucket_is_not_created(s3):
    with pytest.raises(fx.CheckpointError, match="cannot write"):
        fx.save_params(NEW, f"{s3.url}-typo/p.safetensors")
    assert f"{s3.name}-typo" not in [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]]


@pytest.mark.parametrize("size", [10, 6 << 20])
def test_an_interrupted_upload_leaves_the_old_object(s3, monkeypatch, size):
    monkeypatch.setattr("fluximport.storage.output.remote._PART_BYTES", 5 << 20)
    s3.put("a", b"old")
    with pytest.raises(KeyboardInterrupt), resolve_output(f"{s3.url}/a").write(OutputKind("any", bool)) as file:
        file.write(bytes(size))
        raise KeyboardInterrupt
    del file
    gc.collect()
    assert stored(s3.url) == {"a": b"old"}
    assert "Uploads" not in s3.client.list_multipart_uploads(Bucket=s3.name)


def test_an_upload_holds_a_few_parts(s3, monkeypatch):
    def dropping(self, method, *arguments, **options):
        # moto runs in this process, where what it stores would count as ours.
        if method == "upload_part":
            sizes.append(len(options["Body"]))
        return {"ETag": "", "UploadId": ""}

    sizes = []
    monkeypatch.setattr(s3fs.S3File, "_call_s3", dropping)
    monkeypatch.setattr("fluximport.storage.output.remote._PART_BYTES", 5 << 20)
    monkeypatch.setattr("fluximport.formats.tensor_bytes._SLAB_BYTES", 1 << 20)
    output = resolve_output(f"{s3.url}/a")
    assert not output.exists()
    tracemalloc.start()
    try:
        write_safetensors(output, {"w": constant(1, (100, 1 << 20), np.uint8)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 << 20 < 100 << 20 < sum(sizes)


class Outage:
    """Lets a number of changes to the in-memory store through, and fails the next, or all from then on."""

    def __init__(self, patch, allowed, is_lasting):
        self.left, self.is_lasting = allowed, is_lasting
        for method in ("cp_file", "rm_file"):
            patch.setattr(MemoryFileSystem, method, self.guarded(getattr(MemoryFileSystem, method)))

    def guarded(self, method):
        def call(*arguments):
            self.left -= 1
            if self.left == -1 or (self.left < 0 and self.is_lasting):
                raise ConnectionError("the link dropped")
            return method(*arguments)

        return call


@pytest.mark.parametrize("is_lasting", [False, True])
@pytest.mark.parametrize(("old_size", "new_size"), [(8, 8), (8, 16), (8, 99), (99, 8), (99, 99)])
def test_shards_are_whole_wherever_an_upload_stops(memory, monkeypatch, old_size, new_size, is_lasting):
    seen = []
    for allowed in itertools.count():
        folder = f"{memory}/{allowed}"
        write_safetensors_shards(folder, filled(1), max_shard_bytes=old_size)
        with monkeypatch.context() as patch:
            outage = Outage(patch, allowed, is_lasting)
            try:
                write_safetensors_shards(folder, filled(2), max_shard_bytes=new_size)
            except fx.CheckpointError as error:
                assert "the link dropped" in str(error)
        seen.append([float(array[0]) for array in fx.read_state_dict(folder).values()])
        if outage.left >= 0:
            break
    assert seen[-1] == [2, 2, 2]
    assert set(map(tuple, seen)) == {(1, 1, 1), (2, 2, 2)}
    write_safetensors_shards(f"{memory}/fresh", filled(2), max_shard_bytes=new_size)
    assert stored(folder) == stored(f"{memory}/fresh")


def test_shards_replace_those_of_the_same_names_in_a_bucket(s3):
    s3.put("m/config.json", b"mine")
    for value in (1, 2):
        write_safetensors_shards(f"{s3.url}/m", filled(value), max_shard_bytes=16)
    assert len(s3.keys()) == 4
    assert safetensors.numpy.load(s3.get("m/model-00002-of-00002.safetensors"))["c"].tolist() == [2, 2]


def test_an_orbax_folder_is_whole_after_an_upload_that_fails_at_the_last(memory, monkeypatch):
    def failing(self, source, destination):
        if destination.endswith("/run/_METADATA") and not failures:
            failures.append(destination)
            raise KeyboardInterrupt
        plain(self, source, destination)

    failures, plain = [], MemoryFileSystem.cp_file
    fx.save_params(OLD, f"{memory}/run")
    before = stored(memory)
    monkeypatch.setattr(MemoryFileSystem, "cp_file", failing)
    with pytest.raises(KeyboardInterrupt):
        fx.save_params(NEW, f"{memory}/run")
    assert stored(memory) == before


def test_an_orbax_folder_at_an_address_for_reading_gets_advice_that_helps(memory, tmp_path):
    fx.save_params(OLD, f"{memory}/run")
    with pytest.raises(fx.CheckpointError, match="Download it"):
        fx.load_params(f"simplecache::{memory}/run", storage_options={"simplecache": {"cache_storage": str(tmp_path)}})
