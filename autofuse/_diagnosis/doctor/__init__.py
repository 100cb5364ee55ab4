"""`autofuse doctor` works in two steps, so that tests can judge hardware that they do not have.

`gathering.gather` collects `Facts` about this machine, and `findings.findings` judges them.
"""
