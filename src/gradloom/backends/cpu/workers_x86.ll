; What workers.ll needs of an x86 processor.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal void @restore_float_mode(i64 %mode) nounwind {
  %place = alloca i32
  %bits = trunc i64 %mode to i32
  store i32 %bits, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %place)
  ret void
}

; Subnormal numbers take up to a hundred times as long, and an optimizer's averages decay into them.
; Bits 15 and 6 make them zero as results and as operands. Returns the mode before.
define internal i64 @flush_subnormals() nounwind {
  %place = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %place)
  %bits = load i32, ptr %place
  %mode = zext i32 %bits to i64
  %flushing = or i64 %mode, 32832
  call void @restore_float_mode(i64 %flushing)
  ret i64 %mode
}
