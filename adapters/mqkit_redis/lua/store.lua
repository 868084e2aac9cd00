-- The store's writes. A dedupe key holds DONE, or the owner of its claim.
-- KEYS: the keys   ARGV: action, milliseconds, then the owner, or for 'put' the values

local action, ttl = ARGV[1], ARGV[2]
local DONE = 'done'

if action == 'claim' then
  local claim_value, outcomes = 'held by ' .. ARGV[3], {}
  for i, key in ipairs(KEYS) do
    local value = call('SET', key, claim_value, 'NX', 'GET', 'PX', ttl)
    if value == claim_value then call('SET', key, claim_value, 'PX', ttl) end
    -- The values of `Claim`: 0 is acquired, 1 is busy and 2 is done.
    outcomes[i] = (not value or value == claim_value) and 0 or value == DONE and 2 or 1
  end
  return outcomes
elseif action == 'complete' then
  for _, key in ipairs(KEYS) do call('SET', key, DONE, 'PX', ttl) end
elseif action == 'release' then
  local claim_value = 'held by ' .. ARGV[3]
  for _, key in ipairs(KEYS) do
    if call('GET', key) == claim_value then call('DEL', key) end
  end
else
  for i, key in ipairs(KEYS) do call('SET', key, ARGV[2 + i], 'PX', ttl) end
end
