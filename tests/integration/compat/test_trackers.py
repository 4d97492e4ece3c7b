"""Each built-in tracker, on its real library and offline. Those not installed are skipped.

requirements-dev.txt leaves five out. To test them too, install these in an environment of their
own: aim clearml comet_ml dvclive swanlab.
"""

import importlib.util
import json

import pytest

from tests.integration.compat.launching import SCRIPTS, start

OFFLINE = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",  # Or it asks clouds' metadata services, offline too.
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_START_ONLINE": "false",
    "DVC_NO_ANALYTICS": "1",
    "DVC_STUDIO_OFFLINE": "true",
    "HF_HUB_OFFLINE": "1",  # Or Trackio asks the Hub for the user's name.
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "SWANLAB_MODE": "offline",
    "TRACKIO_RECORD_PROVENANCE": "0",
}
FOLDERS = ("HOME", "HF_HOME", "CLEARML_CACHE_DIR", "TRACKIO_DIR")
NAMES = ("aim", "clearml", "comet_ml", "dvclive", "mlflow", "swanlab", "tensorboard", "trackio")


@pytest.mark.parametrize("name", NAMES)
def test_what_is_logged_reads_back(name, tmp_path, monkeypatch):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    monkeypatch.chdir(tmp_path)
    places = dict.fromkeys(FOLDERS, str(tmp_path))
    store = (tmp_path / "mlruns").as_uri()
    start(SCRIPTS / "trackers.py", name, MLFLOW_TRACKING_URI=store, **OFFLINE, **places)
    found = json.loads((tmp_path / "result.json").read_text())
    assert found["attempts"] == []
    assert found["losses"] == [[1, 0.25], [3, 0.75], [5, 2.0]]
    assert found["lr"] == (None if name == "tensorboard" else 0.5)
    said = "\n".join(found["warnings"])
    assert f"{name} cannot record 'odd'" in said
    assert "no_such_option" in said and "The run goes on" in said
