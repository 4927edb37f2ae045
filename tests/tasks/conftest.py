from tests.engine.conftest import detector, scene_records, scenes, sgcls_run  # noqa: F401
