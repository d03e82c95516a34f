#pragma once
// TEMPORARY
#include "sharding/engine/engine.hpp"
