; The loop that every thread of the cpu device runs. workers.py describes the board.

%Task = type { ptr, ptr, i64, i64 }  ; kernel, buffers, group, the first task after its stage
%Line = type [16 x i64]              ; what different threads write stands this far apart
%Board = type {
  i64,          ; threads
  ptr,          ; the function that yields the core
  ptr,          ; the step's tasks; null between steps
  i64,          ; how many they are
  [12 x i64],
  %Line,        ; tasks of the stage that are not yet done
  [0 x %Line]   ; each thread's share: its first unclaimed task * 2^32 + its end
}

; Windows grows a stack only if its pages are first touched in order. A function with a large frame
; would call a system library for that, and kernels call none. So touch 64 KiB for them here.
define internal void @grow_stack() nounwind noinline "no-stack-arg-probe" {
entry:
  %pages = alloca [16 x [4096 x i8]]
  br label %touch
touch:
  %left = phi i64 [16, %entry], [%page, %touch]
  %page = sub i64 %left, 1
  %top = getelementptr [4096 x i8], ptr %pages, i64 %page, i64 4095
  store volatile i8 0, ptr %top
  %is_last = icmp eq i64 %page, 0
  br i1 %is_last, label %done, label %touch
done:
  ret void
}

; Give each thread its share of the stage that starts at task `first`.
define internal void @open_stage(ptr %board, ptr %tasks, i64 %first) nounwind {
entry:
  %threads = load i64, ptr %board
  %end_place = getelementptr %Task, ptr %tasks, i64 %first, i32 3
  %end = load i64, ptr %end_place
  %size = sub i64 %end, %first
  %undone = getelementptr %Board, ptr %board, i64 0, i32 5
  store atomic i64 %size, ptr %undone monotonic, align 8
  br label %share
share:
  ; From the last share to the first. Once all tasks are given out the stage may end, so stop there.
  %after = phi i64 [%threads, %entry], [%thread, %next]
  %stop = phi i64 [%end, %entry], [%start, %next]
  %thread = sub i64 %after, 1
  %product = mul i64 %size, %thread
  %spare = sub i64 %threads, 1
  %rounded = add i64 %product, %spare
  %before = udiv i64 %rounded, %threads
  %start = add i64 %first, %before
  %is_empty = icmp eq i64 %start, %stop
  br i1 %is_empty, label %next, label %give
give:
  %high = shl i64 %start, 32
  %word = or i64 %high, %stop
  %place = getelementptr %Board, ptr %board, i64 0, i32 6, i64 %thread
  store atomic i64 %word, ptr %place release, align 8
  br label %next
next:
  %is_last = icmp eq i64 %start, %first
  br i1 %is_last, label %done, label %share
done:
  ret void
}

; The first task of our own share, or else the last of another's. -1 if there is none.
define internal i64 @claim(ptr %board, i64 %own) nounwind {
entry:
  %threads = load i64, ptr %board
  br label %look
look:
  %thread = phi i64 [%own, %entry], [%thread, %try], [%following, %next]
  %place = getelementptr %Board, ptr %board, i64 0, i32 6, i64 %thread
  %word = load atomic i64, ptr %place monotonic, align 8
  %start = lshr i64 %word, 32
  %stop = and i64 %word, 4294967295
  %has_tasks = icmp ult i64 %start, %stop
  br i1 %has_tasks, label %try, label %next
try:
  %is_own = icmp eq i64 %thread, %own
  %change = select i1 %is_own, i64 4294967296, i64 -1
  %rest = add i64 %word, %change
  %exchange = cmpxchg ptr %place, i64 %word, i64 %rest acq_rel monotonic
  %is_ours = extractvalue { i64, i1 } %exchange, 1
  br i1 %is_ours, label %claimed, label %look
claimed:
  %last = sub i64 %stop, 1
  %task = select i1 %is_own, i64 %start, i64 %last
  ret i64 %task
next:
  %higher = add i64 %thread, 1
  %wraps = icmp eq i64 %higher, %threads
  %following = select i1 %wraps, i64 0, i64 %higher
  %is_round = icmp eq i64 %following, %own
  br i1 %is_round, label %none, label %look
none:
  ret i64 -1
}

; Run a claimed task. Whoever finishes a stage opens the next one, or ends the step.
define internal void @run(ptr %board, i64 %number, ptr %scratch) nounwind {
entry:
  ; The step cannot end while we hold one of its tasks, so its fields are safe to read.
  %step = getelementptr %Board, ptr %board, i64 0, i32 2
  %tasks = load atomic ptr, ptr %step monotonic, align 8
  %place = getelementptr %Task, ptr %tasks, i64 %number
  %task = load %Task, ptr %place
  %kernel = extractvalue %Task %task, 0
  %buffers = extractvalue %Task %task, 1
  %group = extractvalue %Task %task, 2
  %stage_end = extractvalue %Task %task, 3
  call void %kernel(ptr %buffers, i64 %group, ptr %scratch)
  %undone = getelementptr %Board, ptr %board, i64 0, i32 5
  %were_undone = atomicrmw sub ptr %undone, i64 1 acq_rel
  %ends_stage = icmp eq i64 %were_undone, 1
  br i1 %ends_stage, label %stage_ended, label %done
stage_ended:
  %count_place = getelementptr %Board, ptr %board, i64 0, i32 3
  %count = load i64, ptr %count_place
  %ends_step = icmp eq i64 %stage_end, %count
  br i1 %ends_step, label %step_ended, label %go_on
go_on:
  call void @open_stage(ptr %board, ptr %tasks, i64 %stage_end)
  br label %done
step_ended:
  store atomic ptr null, ptr %step release, align 8
  br label %done
done:
  ret void
}

; Run tasks as thread number `own`. Return when no step is running, after more than `patience` spins
; without a task. With `tasks`, first start those `count` tasks as a new step.
define void @work(ptr %board, i64 %own, ptr %scratch, i64 %patience, ptr %tasks, i64 %count) nounwind {
entry:
  %yield_place = getelementptr %Board, ptr %board, i64 0, i32 1
  %step = getelementptr %Board, ptr %board, i64 0, i32 2
  call void @grow_stack()
  %float_mode = call i64 @flush_subnormals()
  %leads = icmp ne ptr %tasks, null
  br i1 %leads, label %start, label %look

start:
  %count_place = getelementptr %Board, ptr %board, i64 0, i32 3
  store i64 %count, ptr %count_place
  store atomic ptr %tasks, ptr %step monotonic, align 8
  call void @open_stage(ptr %board, ptr %tasks, i64 0)
  br label %look

look:
  %spins = phi i64 [0, %entry], [0, %start], [0, %busy], [%more, %between], [%more, %wait], [0, %rest]
  %number = call i64 @claim(ptr %board, i64 %own)
  %has_task = icmp sge i64 %number, 0
  br i1 %has_task, label %busy, label %idle

busy:
  call void @run(ptr %board, i64 %number, ptr %scratch)
  br label %look

idle:
  call void @pause()
  %more = add i64 %spins, 1
  %running = load atomic ptr, ptr %step acquire, align 8
  %is_between = icmp eq ptr %running, null
  br i1 %is_between, label %between, label %wait

between:
  %gives_up = icmp sgt i64 %more, %patience
  br i1 %gives_up, label %leave, label %look

wait:
  ; A long wait may mean that some thread has lost its core, so give up ours now and then.
  %is_long = icmp sgt i64 %more, 500
  br i1 %is_long, label %rest, label %look

rest:
  %yield = load ptr, ptr %yield_place
  call void %yield()
  br label %look

leave:
  call void @restore_float_mode(i64 %float_mode)
  ret void
}
