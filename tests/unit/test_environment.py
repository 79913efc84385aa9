"""Text that has to pass through a config unchanged."""

from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from ddp_launcher.program.configs import as_literal


@given(st.text(alphabet="\\${}a: '"))
def test_resolved_text_survives_a_config(text):
    assert OmegaConf.create({"key": as_literal(text)}).key == text
