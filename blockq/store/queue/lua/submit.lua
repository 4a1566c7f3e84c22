local max_backlog = tonumber(call('HGET', K.meta, 'max_backlog') or default_limit)
local room = max_backlog - unfinished()
local replies = {}
for index, request in ipairs(requests) do
  local earlier = known(request.id)
  if earlier then
    replies[index] = same(earlier, request.fingerprint) and 'ok' or 'id_conflict'
    local callers = replies[index] == 'ok' and load_callers(request.id)
    if callers and request.caller == '' then
      drop_callers(request.id)
    elseif callers then
      callers[request.caller] = true
      save_callers(request.id, callers)
    end
  elseif request.prefix ~= '' and call('HEXISTS', K.prompts, request.prefix) == 0 then
    replies[index] = 'unknown_prefix'
  elseif not has_place(request.tenant, room, max_backlog) then
    replies[index] = 'queue_full'
  elseif is_over_share(request.tenant) then
    replies[index] = 'over_share'
  else
    enter_inbox(request)
    charge(request.id, request.tenant, #request.packed, request.growth_bytes)
    if request.caller ~= '' then save_callers(request.id, {[request.caller] = true}) else drop_callers(request.id) end
    replies[index], room = 'ok', room - 1
  end
end
return replies
