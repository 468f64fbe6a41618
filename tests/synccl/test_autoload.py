"""Installing ISN changes nothing for a program that does not name SynCCL."""

import pytest
import torch.distributed as dist

import synccl_autoload


@pytest.fixture
def backend(monkeypatch):
    """PyTorch's registry, as it is before SynCCL is in it."""
    backend = dist.Backend
    monkeypatch.setattr(backend, "backend_list", [n for n in backend.backend_list if n != "synccl"])
    for table in ("backend_capability", "_plugins", "default_device_backend_map"):
        rest = {k: v for k, v in getattr(backend, table).items() if k.lower() != "synccl"}
        monkeypatch.setattr(backend, table, rest)
    return backend


def test_a_device_without_a_default_gets_none(backend):
    del backend.default_device_backend_map["xpu"]  # as in PyTorch 2.5
    before = dict(backend.default_device_backend_map)
    synccl_autoload.register()
    assert backend.default_device_backend_map == before
    assert str(dist.BackendConfig("synccl")) == "cpu:synccl,cuda:synccl,xpu:synccl"


def test_no_default_is_displaced(backend, monkeypatch):
    real = backend.register_backend

    def as_in_2_6(name, create, devices):
        real(name, create, devices=devices)
        backend.default_device_backend_map |= dict.fromkeys({*devices} - {"cpu", "cuda"}, name)

    monkeypatch.setattr(backend, "register_backend", as_in_2_6)
    synccl_autoload.register()
    assert backend.default_device_backend_map["xpu"] == "xccl"
    assert "SYNCCL" in backend._plugins


def test_a_pytorch_that_refuses_the_backend_still_imports(backend, monkeypatch, caplog):
    monkeypatch.setattr(backend, "register_backend", lambda: None)
    synccl_autoload.register()
    assert "no synccl backend: TypeError" in caplog.text


def test_a_group_that_names_gloo_by_device_is_still_gloos(backend):
    synccl_autoload.register()
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert dist.group.WORLD.name() == "gloo"
    finally:
        dist.destroy_process_group()
