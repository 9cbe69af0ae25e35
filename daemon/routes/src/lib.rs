//! Shortest paths with room, and their backups, for gateways and the planner.
//!
//! A [`Graph`] holds nodes and full-duplex links, each with a capacity and a load. A [`Router`]
//! finds paths in it. Rates are integers in a unit of the caller's choice, so removing a load
//! restores exactly what was there. The same calls always give the same paths.
//!
//! ```
//! use unisono_routes::{Graph, Router, UNLIMITED};
//!
//! // Two networks, joined by two gateways that forward 10 each.
//! let mut graph = Graph::default();
//! let [here, there] = [(); 2].map(|()| graph.add_shareable_node(UNLIMITED));
//! let [first, second] = [(); 2].map(|()| graph.add_node(10));
//! for gateway in [first, second] {
//!     graph.add_link(here, gateway, UNLIMITED);
//!     graph.add_link(gateway, there, UNLIMITED);
//! }
//!
//! let mut router = Router::default();
//! let route = router.path_with_backup(&graph, here, there, 6).unwrap();
//! assert!(route.path.nodes().eq([here, first, there]));
//! assert!(route.backup.unwrap().nodes().eq([here, second, there]));
//!
//! graph.add_load(&route.path, 6);
//! let route = router.path_with_backup(&graph, here, there, 6).unwrap();
//! assert!(route.path.nodes().eq([here, second, there]));
//! assert_eq!(route.backup, None);
//! ```

mod backup;
mod cheapest;
mod graph;
mod path;
mod router;

pub use backup::Route;
pub use graph::{Graph, Link, Node, Rate, UNLIMITED};
pub use path::{Hop, Path};
pub use router::Router;
