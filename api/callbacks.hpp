// A framework's callbacks, as the interfaces that the library uses.
#pragma once

#include "api/boundary.hpp"
#include "bootstrap/rendezvous.hpp"

namespace shardwise {

std::unique_ptr<bootstrap::Store> to_store(const sw_store* store);
std::shared_ptr<Allocator> to_allocator(const sw_allocator* allocator);
std::shared_ptr<Wire> to_wire(const sw_transport* transport);

}  // namespace shardwise
