import re
import shutil
import subprocess

import pytest
import yaml

from scorer_service.fits.registry import Registry
from scorer_service.settings import Settings
from tests.bodies import ROOT
from tests.fits.samples import leaning, store
from tests.programs import program


def build(folder):
    built = yaml.safe_load_all(subprocess.check_output([program("kustomize"), "build", folder]))
    return {(o["kind"], o["metadata"]["name"]): o for o in built}


@pytest.mark.parametrize(("overlay", "gpus"), [("base", None), ("gpu", 1)])
def test_it_builds_with_probes_on_the_grpc_port_and_a_claim_for_each_volume(overlay, gpus):
    built = build(ROOT / "deploy/kubernetes" / overlay)
    template = built["Deployment", "scorer"]["spec"]["template"]
    [container] = template["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["grpc"]["port"] == Settings().grpc_port
    for volume in template["spec"]["volumes"]:
        assert ("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]) in built
    assert built["Service", "scorer"]["spec"]["selector"] == template["metadata"]["labels"]
    assert container["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus


@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_the_fits_component_mounts_a_claim_where_the_scorer_looks(overlay, tmp_path):
    mine = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes") / "mine"
    mine.mkdir()
    (mine / "kustomization.yaml").write_text(f"resources: [../{overlay}]\ncomponents: [../fits]")
    built = build(mine)
    pod = built["Deployment", "scorer"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    claims = {v["name"]: v["persistentVolumeClaim"]["claimName"] for v in pod["volumes"]}
    mounted = {mount["mountPath"]: claims[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted == {"/fits": "scorer-fits", "/models": "scorer-models", "/data": "scorer-data"}
    assert ("PersistentVolumeClaim", "scorer-fits") in built
    assert {"name": "SCORER_FITS", "value": "/fits"} in container["env"]


def test_the_manuals_copy_brings_classifiers_to_a_scorer_that_began_with_an_empty_volume(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    (fits := tmp_path / "fits").mkdir()
    store(fits, leaning())
    registry = Registry(volume, lambda fit: None)
    manual = (ROOT / "docs/deployment.md").read_text()
    [(pack, unpack)] = re.findall(r"(?m)^(.*) \| kubectl exec .* -- (.*) /fits$", manual)
    subprocess.run(f"{pack} | {unpack} volume", shell=True, cwd=tmp_path, check=True)
    registry.refresh()
    assert list(map(str, registry.fits)) == ["team@1"]
