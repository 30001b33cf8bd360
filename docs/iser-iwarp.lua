-- Shows the iSCSI inside iSER over iWARP. Wireshark itself finds iSER only over InfiniBand and RoCE.
local ISER_HEADER, ISCSI_CONTROL = 28, 1 -- RFC 7145, section 9.2
local ISCSI_HEADER = 48
local iscsi = Dissector.get("iscsi")

local function dissect(message, packet, tree)
    if message:len() < ISER_HEADER + ISCSI_HEADER
        or message(0, 1):bitfield(0, 4) ~= ISCSI_CONTROL then
        return false
    end
    iscsi:call(message(ISER_HEADER):tvb(), packet, tree)
    return true
end

Proto("iser_iwarp", "iSER over iWARP"):register_heuristic("iwarp_ddp_rdmap", dissect)
