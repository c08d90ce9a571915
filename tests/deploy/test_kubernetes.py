import subprocess

import pytest
import yaml

from scorer_service.settings import Settings
from tests.bodies import ROOT
from tests.programs import program


@pytest.mark.parametrize(("overlay", "gpus"), [("base", None), ("gpu", 1)])
def test_it_builds_with_probes_on_the_grpc_port_and_a_claim_for_each_volume(overlay, gpus):
    command = [program("kustomize"), "build", ROOT / "deploy/kubernetes" / overlay]
    built = {
        (o["kind"], o["metadata"]["name"]): o
        for o in yaml.safe_load_all(subprocess.check_output(command))
    }
    template = built["Deployment", "scorer"]["spec"]["template"]
    [container] = template["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["grpc"]["port"] == Settings().grpc_port
    for volume in template["spec"]["volumes"]:
        assert ("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]) in built
    assert built["Service", "scorer"]["spec"]["selector"] == template["metadata"]["labels"]
    assert container["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus
