from contextlib import closing

import pytest
from browsers import Page, ScriptedDaemon, start_viewer
from synthetic_video import RIG


@pytest.fixture(scope="session")
def download_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(download_directory):
    with closing(Page(download_directory)) as page:
        yield page


@pytest.fixture
def page(browser):
    yield browser
    assert browser.get_script_errors() == []


@pytest.fixture(scope="module")
def scripted_daemon():
    with ScriptedDaemon(RIG) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def url(scripted_daemon):
    with start_viewer(scripted_daemon.endpoint) as url:
        yield url
