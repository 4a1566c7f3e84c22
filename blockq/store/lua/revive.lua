-- Send a dead letter again, in place of its error result.
local id, out, fingerprint, priority, field, packed = arg(), key(), arg(), number(), arg(), arg()
local earlier = known(id, out)
if call('HEXISTS', K.dead, id) == 0 or (earlier and (earlier ~= fingerprint or not finished(out))) then
  return 0
end
local entry = call('XADD', INBOX[priority], '*', field, packed)
call('HSET', K.arrivals, id, fingerprint .. ' ' .. priority .. ' ' .. entry)
call('HDEL', K.dead, id)
call('DEL', out)
return 1
