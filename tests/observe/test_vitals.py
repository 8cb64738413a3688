import os
import signal
import sys
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from proxy import __version__
from proxy.observe import vitals
from tests.support.proxies import eventually


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_process_metrics_add_up_the_workers_and_outlive_one(spawn):
    proxy = await spawn("--simulate", "--workers", "3", environ={"SEAMLINE_NO_EXTENSIONS": "1"})
    children = Path(f"/proc/{proxy.process.pid}/task/{proxy.process.pid}/children")

    async def read(name):
        families = text_string_to_metric_families((await proxy.scrape()).body.decode())
        (value,) = [sample.value for family in families for sample in family.samples if sample.name == name]
        return value

    async def covers_all():
        pids = children.read_text().split()
        pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids]
        descriptors = [len(os.listdir(f"/proc/{pid}/fd")) for pid in pids]
        return (
            await read("seamline_workers") == 3
            and 0.75 < await read("process_resident_memory_bytes") / (sum(pages) * os.sysconf("SC_PAGE_SIZE")) < 1.25
            and 0.75 < await read("process_open_fds") / sum(descriptors) < 1.25
            and await read("process_cpu_seconds_total")
        )

    cpu = await eventually(covers_all)
    assert await proxy.metric("build_info", version=__version__, compiled="false") == 1
    last = children.read_text().split()[-1]
    os.kill(int(last), signal.SIGKILL)
    await eventually(lambda: len(pids := children.read_text().split()) == 3 and last not in pids)
    assert await eventually(covers_all) >= cpu


@pytest.mark.parametrize(
    ("running", "starved", "busy"), [(0.1, 0, 0.1), (0.95, None, 0.95), (0.3, 0.65, 0.95), (1.2, 0.1, 1)]
)
def test_a_worker_is_busy_while_it_runs_or_waits_for_a_cpu(monkeypatch, running, starved, busy):
    monkeypatch.setattr(vitals.time, "process_time", lambda: 0)
    registry = CollectorRegistry()
    worker = vitals.Vitals(registry)
    for second in range(1, 5):
        monkeypatch.setattr(vitals.time, "process_time", lambda now=second: running * now)
        monkeypatch.setattr(vitals, "_seconds_awaiting_cpu", lambda now=second: starved and starved * now)
        worker.sample(second, 0)
    assert registry.get_sample_value("seamline_worker_busy_ratio") == pytest.approx(busy)
    assert registry.get_sample_value("process_cpu_seconds_total") == pytest.approx(4 * running)
