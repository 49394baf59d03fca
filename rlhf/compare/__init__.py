"""`python -m rlhf.compare`: is one model better than another?"""
