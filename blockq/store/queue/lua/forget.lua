for _, id in ipairs(ids) do
  -- Pieces have no expiry before their result, and that is quicker to ask than to read it.
  if call('PTTL', OUT[id]) > 0 or finished(id) then
    call('DEL', OUT[id])
    discharge(id)
  end
end
