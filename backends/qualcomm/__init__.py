"""Qualcomm HTP, through ExecuTorch's QNN backend."""
