write_even_when_full()
local held, until_ms = {}, whole(now_ms() + ms)
for _, lease in ipairs(leases) do
  local offer = call('HGET', offers, lease.id)
  if offer and (call('GET', lease.holder) or holder) == holder then
    call('SET', lease.holder, holder)
    call('PEXPIRE', lease.holder, whole(ms))  -- unlike SET, it takes 0, which ends the lease
    call('ZADD', lease.ends, until_ms, lease.id)
    call('ZADD', tenants, call('ZRANGE', lease.ends, 0, 0, 'WITHSCORES')[2], lease.tenant)
    held[#held + 1] = offer
  end
end
return held
