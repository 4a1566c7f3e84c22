write_even_when_full()
local SAMPLES, MOST, MOST_BYTES = '300', '500', 4194304

call('HSET', K.meta, 'max_backlog', whole(max_backlog), 'tokenizer_in_use', tokenizer)
reclaim()
if sample then
  local counters = call('HGETALL', K.stats)
  call('XADD', K.history, 'MAXLEN', SAMPLES, '*', 'backlog', whole(own_unfinished()), unpack(counters))
end

local overdue, size = {}, 0
for _, id in ipairs(call('ZRANGEBYSCORE', K.deadlines, '-inf', whole(now_ms()), 'LIMIT', '0', MOST)) do
  if (load_record(id) or {}).partition == PARTITION then
    local payload = call('HGET', K.requests, id) or ''
    table.insert(overdue, {id = id, payload = payload})
    size = size + #payload
    if size > MOST_BYTES then break end
  else
    call('ZREM', K.deadlines, id)
  end
end
return overdue
