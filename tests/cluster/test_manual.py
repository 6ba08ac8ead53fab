from helpers import ROOT
from manual import follow

ETCD = "http://10.0.0.7:2379"


def test_the_deployment_page_can_be_followed(postgres, tmp_path):
    page = tmp_path / "page.md"
    text = (ROOT / "docs/guides/deployment.md").read_text()
    page.write_text(text.replace("postgresql://kv@db/kv", f"{postgres.local_url}&schema=manual"))
    before = f"export KVRATCHET_SECRET=s\netcd --listen-client-urls {ETCD} --advertise-client-urls {ETCD} &\n"
    output = follow(page, tmp_path, before)
    assert "coordinator leads" in output and "3 tcp://10.0.0.4:" in output
