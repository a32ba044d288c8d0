; What workers.ll needs of any other processor. Arm handles subnormal numbers at full speed.

define internal void @pause() nounwind {
  fence seq_cst
  ret void
}

define internal void @restore_float_mode(i64 %mode) nounwind {
  ret void
}

define internal i64 @flush_subnormals() nounwind {
  ret i64 0
}
