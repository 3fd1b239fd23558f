from tests.engines.with_vllm.platform import install

install()
