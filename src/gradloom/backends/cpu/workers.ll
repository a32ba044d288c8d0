; The loop that every thread of the cpu device runs: claim the next task, wait until the tasks that
; it depends on are done, run it. workers.py describes the board and fills it in.

%Task = type { ptr, ptr, i64, i64 }  ; kernel, buffers, group, tasks of the step that it waits for

; Spin until `count` tasks are done. A long wait means that some thread has lost its core, so give
; up ours now and then.
define internal void @wait_for(ptr %done, i64 %count, ptr %yield) nounwind {
entry:
  br label %look
look:
  %spins = phi i64 [0, %entry], [%more, %spin], [0, %rest]
  %finished = load atomic i64, ptr %done acquire, align 8
  %is_ready = icmp sge i64 %finished, %count
  br i1 %is_ready, label %end, label %spin
spin:
  call void @pause()
  %more = add i64 %spins, 1
  %is_long = icmp sgt i64 %more, 500
  br i1 %is_long, label %rest, label %look
rest:
  call void %yield()
  br label %look
end:
  ret void
}

; Run tasks, and return after `patience` spins without one. With `tasks`, first publish those
; `count` tasks as a new step, and return only when all of them are done.
define void @work(ptr %board, ptr %scratch, i64 %patience, ptr %tasks, i64 %count) nounwind {
entry:
  %claimed = getelementptr i64, ptr %board, i64 0
  %done = getelementptr i64, ptr %board, i64 16
  %published = getelementptr i64, ptr %board, i64 32
  %step_start = getelementptr i64, ptr %board, i64 33
  %step_tasks = getelementptr i64, ptr %board, i64 34
  %yield_place = getelementptr i64, ptr %board, i64 35
  %yield = load ptr, ptr %yield_place
  %float_mode = call i64 @flush_subnormals()
  %leads = icmp ne ptr %tasks, null
  br i1 %leads, label %publish, label %look

publish:
  %before = load atomic i64, ptr %published monotonic, align 8
  store i64 %before, ptr %step_start
  store ptr %tasks, ptr %step_tasks
  %after = add i64 %before, %count
  store atomic i64 %after, ptr %published release, align 8
  br label %look

look:
  %spins = phi i64 [0, %entry], [0, %publish], [0, %claim], [0, %run], [%more, %idle]
  %ticket = load atomic i64, ptr %claimed monotonic, align 8
  %limit = load atomic i64, ptr %published acquire, align 8
  %has_work = icmp slt i64 %ticket, %limit
  br i1 %has_work, label %claim, label %idle

claim:
  %next_ticket = add i64 %ticket, 1
  %exchange = cmpxchg ptr %claimed, i64 %ticket, i64 %next_ticket acq_rel monotonic
  %is_ours = extractvalue { i64, i1 } %exchange, 1
  br i1 %is_ours, label %run, label %look

run:
  ; The step cannot end while we hold one of its tickets, so its fields are safe to read.
  %start = load i64, ptr %step_start
  %table = load ptr, ptr %step_tasks
  %number = sub i64 %ticket, %start
  %place = getelementptr %Task, ptr %table, i64 %number
  %task = load %Task, ptr %place
  %kernel = extractvalue %Task %task, 0
  %buffers = extractvalue %Task %task, 1
  %group = extractvalue %Task %task, 2
  %waits_for = extractvalue %Task %task, 3
  %needed = add i64 %start, %waits_for
  call void @wait_for(ptr %done, i64 %needed, ptr %yield)
  call void %kernel(ptr %buffers, i64 %group, ptr %scratch)
  atomicrmw add ptr %done, i64 1 acq_rel
  br label %look

idle:
  call void @pause()
  %more = add i64 %spins, 1
  %gives_up = icmp sgt i64 %more, %patience
  br i1 %gives_up, label %leave, label %look

leave:
  %all = select i1 %leads, i64 %limit, i64 0
  call void @wait_for(ptr %done, i64 %all, ptr %yield)
  call void @restore_float_mode(i64 %float_mode)
  ret void
}
