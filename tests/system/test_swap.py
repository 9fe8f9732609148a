"""The cp of the schedulers' images, which must replace the node's library without ending a job."""

import shutil

import pytest
from harness.paths import CLI, LIBRARY, ROOT
from harness.process import output, run

CP = ROOT / "deploy/kubernetes/cp-by-rename"


@pytest.mark.parametrize("words", ['"$1/libvgpu.so" "$2/libvgpu.so"', '-f "$1"/* "$2/"',
                                   '-f "$1/libvgpu.so" "$2/libvgpu.so"'], ids=["hami", "volcano", "kai"])
def test_a_running_job_keeps_its_library_and_the_next_gets_the_new_one(machine, tmp_path, words):
    image, node = tmp_path / "the image", tmp_path / "the node"
    for folder in image, node:
        folder.mkdir()
        shutil.copy(LIBRARY, folder / "libvgpu.so")
        (folder / "ld.so.preload").write_text(folder.name)
    output(run(CLI, "bake", node / "libvgpu.so", "GPUQUOTA_MODE=warn"))
    (tmp_path / "libvgpu.so").symlink_to(node / "libvgpu.so")  # LD_PRELOAD cannot hold a space

    def start(name):
        job = machine.worker(env={"LD_PRELOAD": tmp_path / "libvgpu.so", "CUDA_DEVICE_MEMORY_LIMIT": "1g",
                                  "CUDA_DEVICE_MEMORY_SHARED_CACHE": tmp_path / f"{name}.cache"})
        job("cuda.start()")
        return job

    running = start("running")
    output(run("sh", "-c", f'"$0" {words}', CP, image, node))
    assert running("cuda.code_of(cuda.alloc, 2 * GIB)") == 0
    assert start("next")("cuda.code_of(cuda.alloc, 2 * GIB) == cuda.OUT_OF_MEMORY")
    assert sorted(path.name for path in node.iterdir()) == ["ld.so.preload", "libvgpu.so"]


def test_other_uses_are_those_of_cp(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/file").write_text("text")
    output(run(CP, "-r", "folder", "copy", cwd=tmp_path))
    output(run(CP, "copy/file", "new", cwd=tmp_path))
    for words in ["missing", "new"], ["folder/file", "copy/file", "new"], []:
        assert run(CP, *words, cwd=tmp_path).returncode == 1
    assert (tmp_path / "new").read_text() == "text"
