if call('GET', job.holder) ~= holder then return false end
local ledger = call('HMGET', job.ledger, 'tenant', 'written')
local tenant, written = ledger[1], tonumber(ledger[2] or 0)
if written ~= at then return written == at + #data end

write_even_when_full()
if #data > 0 then
  call('APPEND', job.open, data)
  call('HINCRBY', job.ledger, 'written', #data)
  call('HINCRBY', job.ledger, 'stored', whole(size))
  call('HINCRBY', job.usage, 'stored:' .. tenant, whole(size))
end
if call('STRLEN', job.open) >= seal_at then
  local part, number = call('GET', job.open), call('HINCRBY', job.ledger, 'parts:results', 1) - 1
  call('HSET', job.staged, 'results-' .. whole(number), part)
  call('DEL', job.open)
  call('HINCRBY', job.ledger, 'staged', #part)
  call('HINCRBY', job.usage, 'staged:' .. tenant, #part)
  call('ZADD', job.unmoved, 'NX', whole(now_ms()), job.id)
end
return true
