; The meaning of the AVX-512 BF16 and AMX instructions that we use, for one thread.

@tiles = internal global [8 x [16 x <16 x i32>]] zeroinitializer

define internal <16 x float> @emulated.avx512bf16.dpbf16ps.512(
    <16 x float> %total, <32 x bfloat> %a, <32 x bfloat> %b) alwaysinline {
  %x = bitcast <32 x bfloat> %a to <16 x i32>
  %y = bitcast <32 x bfloat> %b to <16 x i32>
  %sum = call <16 x float> @add_pairs(<16 x float> %total, <16 x i32> %x, <16 x i32> %y)
  ret <16 x float> %sum
}

define internal <16 x float> @add_pairs(<16 x float> %total, <16 x i32> %x, <16 x i32> %y) noinline {
  %x0 = shl <16 x i32> %x, splat (i32 16)
  %y0 = shl <16 x i32> %y, splat (i32 16)
  %x1 = and <16 x i32> %x, splat (i32 -65536)
  %y1 = and <16 x i32> %y, splat (i32 -65536)
  %a0 = bitcast <16 x i32> %x0 to <16 x float>
  %b0 = bitcast <16 x i32> %y0 to <16 x float>
  %a1 = bitcast <16 x i32> %x1 to <16 x float>
  %b1 = bitcast <16 x i32> %y1 to <16 x float>
  %first = fmul <16 x float> %a0, %b0
  %second = fmul <16 x float> %a1, %b1
  %half = fadd <16 x float> %total, %first
  %sum = fadd <16 x float> %half, %second
  ret <16 x float> %sum
}

define internal void @emulated.ldtilecfg(ptr %place) {
  ret void
}

define internal void @emulated.tilerelease() {
  ret void
}

define internal ptr @row_of(i8 %tile, i64 %row) {
  %place = getelementptr [16 x <16 x i32>], ptr @tiles, i8 %tile, i64 %row
  ret ptr %place
}

define internal void @emulated.tilezero(i8 %tile) noinline {
  %place = call ptr @row_of(i8 %tile, i64 0)
  store volatile <256 x i32> zeroinitializer, ptr %place, align 4
  ret void
}

define internal void @copy_rows(ptr %to, i64 %to_stride, ptr %from, i64 %from_stride) noinline {
entry:
  br label %copy
copy:
  %row = phi i64 [0, %entry], [%next, %copy]
  %from_offset = mul i64 %row, %from_stride
  %to_offset = mul i64 %row, %to_stride
  %source = getelementptr i8, ptr %from, i64 %from_offset
  %target = getelementptr i8, ptr %to, i64 %to_offset
  %words = load volatile <16 x i32>, ptr %source, align 4
  store <16 x i32> %words, ptr %target, align 4
  %next = add i64 %row, 1
  %is_last = icmp eq i64 %next, 16
  br i1 %is_last, label %end, label %copy
end:
  ret void
}

define internal void @emulated.tileloadd64(i8 %tile, ptr %place, i64 %stride) {
  %own = call ptr @row_of(i8 %tile, i64 0)
  call void @copy_rows(ptr %own, i64 64, ptr %place, i64 %stride)
  ret void
}

define internal void @emulated.tileloaddt164(i8 %tile, ptr %place, i64 %stride) {
  call void @emulated.tileloadd64(i8 %tile, ptr %place, i64 %stride)
  ret void
}

define internal void @emulated.tilestored64(i8 %tile, ptr %place, i64 %stride) {
  %own = call ptr @row_of(i8 %tile, i64 0)
  call void @copy_rows(ptr %place, i64 %stride, ptr %own, i64 64)
  ret void
}

; Each row of the sums gains, for each word k of A's row, that word's pair times B's row k.
define internal void @emulated.tdpbf16ps(i8 %sums, i8 %a, i8 %b) noinline {
entry:
  br label %step
step:
  %number = phi i64 [0, %entry], [%next, %step]
  %row = lshr i64 %number, 4
  %k = and i64 %number, 15
  %a_row = call ptr @row_of(i8 %a, i64 %row)
  %b_row = call ptr @row_of(i8 %b, i64 %k)
  %sums_row = call ptr @row_of(i8 %sums, i64 %row)
  %word_place = getelementptr i32, ptr %a_row, i64 %k
  %word = load i32, ptr %word_place
  %one = insertelement <16 x i32> poison, i32 %word, i32 0
  %x = shufflevector <16 x i32> %one, <16 x i32> poison, <16 x i32> zeroinitializer
  %y = load <16 x i32>, ptr %b_row, align 4
  %old = load <16 x float>, ptr %sums_row, align 4
  %new = call <16 x float> @add_pairs(<16 x float> %old, <16 x i32> %x, <16 x i32> %y)
  store <16 x float> %new, ptr %sums_row, align 4
  %next = add i64 %number, 1
  %is_last = icmp eq i64 %next, 256
  br i1 %is_last, label %end, label %step
end:
  ret void
}
