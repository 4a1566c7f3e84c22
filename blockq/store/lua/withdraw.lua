-- End requests from outside (cancelled, expired, lost), wherever they are. Replies 1 for each that
-- this call ended. An entry that came by plain XADD and is not sealed yet must be pointed out.
write_even_when_full()
local only_lost = number() == 1
local ended, held = {}, {}
for index = 1, number() do
  local id, out, hint, result = arg(), key(), list(), ending()
  local fingerprint, block, prefix, lane = record(id)
  ended[index] = 0
  if fingerprint then
    if not only_lost then
      finish(id, out, result, fingerprint, prefix, lane)
      if call('HEXISTS', K.holders, block) == 1 then held[#held + 1] = id end
      ended[index] = 1
    end
  else
    local priority, entry
    fingerprint, priority, entry = arrival(id)
    if not fingerprint and hint[1] and in_inbox(tonumber(hint[2]), hint[3]) and not finished(out) then
      fingerprint, priority, entry = hint[1], tonumber(hint[2]), hint[3]
    end
    if fingerprint and not (only_lost and in_inbox(priority, entry)) then
      leave_inbox(priority, entry)
      call('HDEL', K.arrivals, id)
      write_result(id, out, fingerprint, result)
      ended[index] = 1
    end
  end
end
-- One signal for them all: the stream keeps only the last few hundred.
if held[1] then signal('drop', table.concat(held, '\n')) end
return ended
