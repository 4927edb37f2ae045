from tests.plugins.fixtures import forgetting_plugins  # noqa: F401
