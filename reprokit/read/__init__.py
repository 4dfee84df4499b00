"""Printed graphs and generated repros to cases. They come from strangers, so they are parsed and never run."""
