"""Asks the model of the newest fine-tune with the given name for a picture."""

import argparse
import sys
from pathlib import Path

import tunery


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job_name")
    parser.add_argument("prompt")
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with tunery.Client() as client:
        finished = client.jobs.list(kind="fine_tune", status="succeeded")
        job = next((job for job in finished if job.name == args.job_name), None)
        if job is None or job.fine_tuned_model is None:
            sys.exit(f"No fine-tune named {args.job_name} has succeeded; `tunery jobs` lists them.")
        reply = client.generate_images(job.fine_tuned_model, args.prompt, seed=args.seed)
        reply.data[0].save(args.picture)


if __name__ == "__main__":
    main()
