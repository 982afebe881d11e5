from tunery_runtime.task import importing, run

with importing():
    from tunery_runtime.train.start import main

run(main)
