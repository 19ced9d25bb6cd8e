"""Train a model. `python train.py --help` lists the settings."""

from skimlm.scripts.train import main

if __name__ == "__main__":
    main()
