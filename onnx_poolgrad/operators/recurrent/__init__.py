"""Recurrent layers: one direction of an RNN, a GRU or an LSTM, and its gradient."""
