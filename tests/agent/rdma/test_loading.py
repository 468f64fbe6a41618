"""The shim as a file: how it is built, and what it does to programs that it is loaded into."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from isn_agent import settings
from isn_agent.rdma import preload
from isn_agent.rdma.preload import LIBRARY
from tests.support.processes import ROOT, eventually, run
from tests.support.verbs import AGENT, cc

PRELOADED = os.environ | {"LD_PRELOAD": str(LIBRARY)}


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def test_its_layouts_are_those_of_libibverbs():
    fields = {
        "device": "name ibdev_path",
        "context": "device",
        "qp": "context qp_num state qp_type",
        "ah_attr": "grh.dgid grh.flow_label grh.sgid_index grh.traffic_class is_global port_num",
        "qp_attr": "qp_state path_mtu rq_psn sq_psn dest_qp_num ah_attr rate_limit",
    }
    equal = [
        (f"sizeof(struct {s})", f"sizeof(struct ibv_{s})") for s in ("qp_attr", "qp_init_attr")
    ]
    for struct, names in fields.items():
        for name in names.split():
            for measure in ("offsetof(struct {}, {})", "sizeof(((struct {} *)0)->{})"):
                equal.append((measure.format(struct, name), measure.format(f"ibv_{struct}", name)))
    header = (LIBRARY.parent / "verbs_abi.h").read_text()
    equal += [(f"(int){name}", f"(int)IBV_{name}") for name in re.findall(r"\b(QP\w+) =", header)]
    checks = "".join(f'_Static_assert({ours} == {real}, "{ours}");\n' for ours, real in equal)
    cc("-fsyntax-only", source=f"#include <infiniband/verbs.h>\n{header}{checks}")


def test_it_needs_nothing_newer_than_glibc_2_17():
    needed = re.findall(r"NEEDED\s+(\S+)", output("objdump", "-p", LIBRARY))
    assert needed == ["libdl.so.2", "libpthread.so.0"]
    wanted = output("nm", "-D", "--undefined-only", LIBRARY)
    assert "@" not in wanted
    files = re.findall(r"/\S+", output("ldd", LIBRARY))
    versions = re.findall(r" (\w+)@+GLIBC_2\.(\d+)", output("nm", "-D", "--defined-only", *files))
    old = {name for name, minor in versions if int(minor) <= 17}
    assert set(re.findall(r" U (\w+)", wanted)) - old == set()


def test_it_passes_on_every_variable_that_names_a_job():
    assert all(f"\0{name}\0".encode() in LIBRARY.read_bytes() for name in settings._JOB_VARIABLES)


LOOKS_FOR_VERBS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
extern int ibv_modify_qp() __attribute__((weak));
int main(void) {
    printf("%d", ibv_modify_qp != NULL);
    printf("%d", dlsym(RTLD_DEFAULT, "ibv_modify_qp") != NULL);
    printf("%d", dlvsym(RTLD_DEFAULT, "ibv_modify_qp", "IBVERBS_1.1") != NULL);
    printf("%d", dlerror() != NULL);
    printf("%d", dlvsym(dlopen(NULL, RTLD_NOW), "ibv_modify_qp", "IBVERBS_1.1") != NULL);
    printf("%d", dlopen("libibverbs.so", RTLD_NOW) != NULL);
    printf("%d", dlopen("libibverbs.so.1", RTLD_NOW) != NULL);
}
"""


@pytest.mark.root
def test_a_root_with_no_libibverbs_looks_the_same_with_it(tmp_path):
    cc("-ldl", "-o", tmp_path / "look", source=LOOKS_FOR_VERBS)
    shutil.copy(LIBRARY, tmp_path)
    for file in re.findall(r"/\S+", output("ldd", LIBRARY)):
        copy = tmp_path / file[1:]
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    code = "import os, sys; os.chroot(sys.argv[1]); "
    code += "os.execve('/look', ['look'], {'LD_PRELOAD': sys.argv[2]})"
    for preloads in ("", f"/{LIBRARY.name}"):
        said = output(sys.executable, "-c", code, tmp_path, preloads, stderr=subprocess.STDOUT)
        assert said == "0001000"


def test_the_real_libibverbs_is_found_by_version_as_nccl_finds_it():
    code = """if True:
        import ctypes as c
        libc, verbs = c.CDLL(None), c.CDLL("libibverbs.so.1")
        libc.dlvsym.restype = c.c_void_p
        for name in ("ibv_modify_qp", "ibv_query_qp", "ibv_nothing"):
            found = libc.dlvsym(c.c_void_p(verbs._handle), name.encode(), b"IBVERBS_1.1")
            print(found and found == c.cast(verbs[name], c.c_void_p).value)
    """
    assert output(sys.executable, "-c", code).split() == ["True", "True", "None"]
    assert output(sys.executable, "-c", code, env=PRELOADED).split() == ["False", "True", "None"]


#: It wraps dlsym as GPU-sharing libraries do, and ibv_modify_qp as a profiler does.
USERS_PRELOAD = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
void *dlsym(void *handle, const char *name) {
    void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return real(handle, name);
}
int ibv_modify_qp(void *qp, void *attr, int mask) {
    fputs("wrapped\\n", stderr);
    int (*real)() = dlvsym(HANDLE, "ibv_modify_qp", "IBVERBS_1.1");
    return real(qp, attr, mask);
}
"""


@pytest.mark.parametrize("handle", ["RTLD_NEXT", 'dlopen("libibverbs.so.1", RTLD_NOW)'])
def test_a_preload_of_the_users_own_works_on_either_side(host, handle):
    theirs = host.folder / "theirs.so"
    cc("-shared", "-fPIC", "-O2", f"-DHANDLE={handle}", "-o", theirs, source=USERS_PRELOAD)
    for label, preloads in enumerate([f"{LIBRARY}:{theirs}", f"{theirs} {LIBRARY}"], 1):
        rank = host.start_rank("linked", LD_PRELOAD=preloads)
        assert rank.connect() == [label]
        assert rank.finish() == "wrapped\n" * 3


def test_a_plugin_with_a_private_libibverbs(host):
    """Python wheels bundle theirs under another name, and are loaded with RTLD_LOCAL."""
    support = ROOT / "tests/support/verbs"
    private = host.folder / "libibverbs-1a2b.so.1"
    script = f"-Wl,--version-script={host.programs}/map"
    cc(support / "libibverbs.c", "-shared", "-fPIC", script, "-o", private)
    cc(support / "rank.c", private, "-shared", "-fPIC", "-o", host.folder / "plugin.so")
    code = f"import ctypes; ctypes.CDLL('{host.folder}/plugin.so').main()"
    rank = host.start_rank(within=[sys.executable, "-c", code])
    assert rank.connect(2) == [1, 2]
    assert rank.finish() == ""


def test_a_program_with_a_sanitizer_starts(tmp_path):
    cc("-fsanitize=address", "-o", tmp_path / "checked", source="int main(void) { return 0; }")
    subprocess.run(tmp_path / "checked", env=PRELOADED, check=True)


def test_run_keeps_the_users_preloads(bare_host):
    environment = bare_host.environment | {"LD_PRELOAD": "libm.so.6 libdl.so.2"}
    said = output(*AGENT, "run", "--", "printenv", "LD_PRELOAD", env=environment)
    assert said == f"{LIBRARY}:libm.so.6:libdl.so.2\n"
    assert preload.added_to("/run/isn/libisn_verbs.so") == str(LIBRARY)
    assert preload.added_to("libasan.so.8:a.so") == f"libasan.so.8:{LIBRARY}:a.so"


def test_a_new_agent_leaves_the_copy_that_jobs_have_loaded(host):
    copy = host.socket.with_name(LIBRARY.name)
    rank = host.start_rank(LD_PRELOAD=str(copy), ISN_AGENT=None)
    assert rank.connect() == [1]
    loaded = copy.stat().st_ino
    host.agent.terminate()
    host.agent.wait()
    host.start_agent()
    assert copy.stat().st_ino != loaded
    assert rank.connect(first=1) == [2]
    eventually(lambda: len(host.controller.intents) == 2)


@pytest.mark.root
def test_a_folder_that_is_mounted_noexec_is_named(tmp_path):
    code = f"from isn_agent.rdma.preload import *; copy_to(Path('{tmp_path}'))"
    script = f'mount -t tmpfs -o noexec none {tmp_path} && "$0" -c "$1"'
    done = run("/usr/bin/unshare", "--mount", "sh", "-c", script, sys.executable, code)
    assert "mounted noexec; give another folder with --shim-folder" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_the_wheel_is_built_with_or_without_a_compiler(bare_host, tmp_path, compiler):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT / "agents", env=os.environ | {"CC": compiler}, check=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    options = {"env": bare_host.environment | {"PYTHONPATH": str(tmp_path)}}
    shim = run("isn-agent", "shim", **options)
    job = run("isn-agent", "run", "--", "sh", "-c", "echo $LD_PRELOAD", **options)
    if compiler == "cc":
        assert "linux" in wheel.name
        assert job.stdout == shim.stdout
        assert Path(shim.stdout.strip()).is_relative_to(tmp_path)
        assert ctypes.CDLL(shim.stdout.strip())
    else:
        assert (shim.returncode, job.returncode, job.stdout) == (2, 0, "\n")
        assert "install gcc" in shim.stderr
        assert "install gcc" in job.stderr
