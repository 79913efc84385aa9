from pathlib import Path

from setuptools import find_namespace_packages, setup

setup(
    name="hydra-ddp-launcher",
    version="0.3.0",
    description="Parallel Hydra sweeps of distributed PyTorch jobs",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    # Hydra scans the namespace package's folders, which an editable install exposes only with this.
    package_dir={"": "."},
    packages=find_namespace_packages(include=["hydra_plugins.*", "ddp_launcher", "ddp_launcher.*"]),
    package_data={"ddp_launcher": ["py.typed", "report/html/*", "report/html/scripts/*"]},
    entry_points={
        "console_scripts": ["hydra-ddp = ddp_launcher.cli.main:main"],
        "lightning.pytorch.callbacks_factory": ["ddp_launcher = ddp_launcher.integrations:for_lightning"],
        "pytorch_lightning.callbacks_factory": ["ddp_launcher = ddp_launcher.integrations:for_pytorch_lightning"],
    },
    python_requires=">=3.10",
    install_requires=[
        "hydra-core>=1.3.2,<1.5; python_version < '3.14'",
        # Hydra 1.3 crashes on Python 3.14. Naming a release candidate lets pip install one.
        "hydra-core>=1.4.0rc3,<1.5; python_version >= '3.14'",
        "omegaconf>=2.3",
        "torch>=2.4",
        "joblib>=1.4",
        "cloudpickle>=3.0",
        "nvidia-ml-py>=12",
        "psutil>=6",
        "pyyaml>=6",
        "rich>=13.7",
        "scipy>=1.11",
    ],
    extras_require={
        "etcd": ["python-etcd>=0.4.5"],
        "optuna": ["optuna>=2.10"],
        "report": ["plotly>=5.20"],
        "ray": ["ray>=2.40"],
        "examples": ["scikit-learn"],
        "dev": [
            "hypothesis",
            "mypy",
            "optuna",
            "playwright==1.63.*",  # 1.66 sends a command that Firefox ESR 153 does not know
            "plotly",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "scikit-learn",
            "tqdm",
            "types-psutil",
        ],
    },
    classifiers=[
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
    ],
)
