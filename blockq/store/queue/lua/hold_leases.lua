write_even_when_full()
local held, now = {}, whole(now_ms())
for _, lease in ipairs(leases) do
  if (call('GET', lease.key) or holder) == holder then
    call('SET', lease.key, holder)
    call('PEXPIRE', lease.key, whole(ms))  -- unlike SET, it takes 0, which ends the lease
    call('ZADD', active, 'XX', now, lease.batch_id)
    held[#held + 1] = lease.batch_id
  end
end
return held
