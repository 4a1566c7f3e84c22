-- Give inbox entries an error result. Where the id is another request's, the error goes to the
-- key of the entry's own id, and the other request is left alone.
write_even_when_full()
for _ = 1, number() do
  local priority, entry, id, fingerprint, result = number(), arg(), arg(), arg(), ending()
  local out, spare = key(), key()
  local sent, sent_to, sent_as = arrival(id)
  if redis.pcall('XACK', INBOX[priority], GROUP, entry) == 1 then
    call('XDEL', INBOX[priority], entry)
    if sent_to == priority and sent_as == entry then
      call('HDEL', K.arrivals, id)
      fingerprint = sent
    end
    local earlier = known(id, out)
    if not earlier then
      write_result(id, out, fingerprint, result)
    elseif earlier ~= fingerprint then
      write_result(entry, spare, fingerprint, result)
    end
  end
end
