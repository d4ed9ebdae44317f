"""Starts or joins Ray, and checks that the cluster can run the job."""
