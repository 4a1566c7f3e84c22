-- Where the id is another request's, the error goes to the
-- key of the entry's own id, and the other request is left alone.
write_even_when_full()
for _, bad in ipairs(entries) do
  local id, fingerprint = bad.ending.id, bad.fingerprint
  if leave_inbox(bad, true) then
    if has_arrived_at(id, bad) then
      fingerprint = load_arrival(id).fingerprint
      call('HDEL', K.arrivals, id)
    end
    local earlier = known(id)
    if not same(earlier, fingerprint) then write_result(earlier and bad.entry or id, fingerprint, bad.ending) end
  end
end
