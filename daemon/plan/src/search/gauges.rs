//! How much room each direction of a link and each node has left, and what overloading it costs.
//!
//! The search may overload them on its way. One that stays overloaded grows dearer, until flows
//! give way or a link is added.

use unisono_routes::Rate;

/// A node's number, or a hop's index plus the count of nodes.
pub type Resource = usize;

/// What a unit of overload costs at first, in units of load.
const BASE_WEIGHT: f32 = 1.0;
const MAX_WEIGHT: f32 = 1e7;

#[derive(Clone, Copy, Debug)]
pub struct Gauge {
    /// Negative when overloaded.
    pub room: i64,
    weight: f32,
    /// Up to 255 when full. It rises faster than the load, to steer flows that have a choice.
    pub crowding: u16,
    pub is_closed: bool,
}

#[derive(Clone)]
pub struct Gauges {
    all: Vec<Gauge>,
    overloaded: Vec<Resource>,
    /// Where each overloaded resource is in that list.
    position: Vec<u32>,
    /// Those whose weight is above the base.
    raised: Vec<Resource>,
    /// What any overload counts for besides its size, lest a small one be too cheap to mend.
    step: f64,
    /// The sum of the overloads.
    pub excess: u128,
    /// The same, weighted.
    pub strain: f64,
}

impl Gauges {
    pub fn new(typical_rate: f64) -> Self {
        Self {
            all: Vec::new(),
            overloaded: Vec::new(),
            position: Vec::new(),
            raised: Vec::new(),
            step: typical_rate / 4.0,
            excess: 0,
            strain: 0.0,
        }
    }

    /// Makes sure that there are `count` resources.
    pub fn grow_to(&mut self, count: usize) {
        let idle = Gauge { room: 0, weight: BASE_WEIGHT, crowding: 0, is_closed: false };
        self.all.resize(count.max(self.all.len()), idle);
        self.position.resize(self.all.len(), 0);
    }

    #[inline]
    pub fn get(&self, resource: Resource) -> &Gauge {
        &self.all[resource]
    }

    pub fn set_closed(&mut self, resource: Resource, is_closed: bool) {
        self.all[resource].is_closed = is_closed;
    }

    pub fn overloaded(&self) -> &[Resource] {
        &self.overloaded
    }

    /// The strain on `resource` if it had this much room.
    #[inline]
    pub fn strain_at(&self, resource: Resource, room: i64) -> f64 {
        if room < 0 {
            f64::from(self.all[resource].weight) * (self.step - room as f64)
        } else {
            0.0
        }
    }

    /// How the strain would change if the load on `resource` did.
    #[inline]
    pub fn strain_of_adding(&self, resource: Resource, load: i64) -> f64 {
        let room = self.all[resource].room;
        self.strain_at(resource, room - load) - self.strain_at(resource, room)
    }

    #[inline]
    pub fn set(&mut self, resource: Resource, load: Rate, capacity: Rate) {
        let (before, room) = (self.all[resource].room, capacity as i64 - load as i64);
        let fill = (load as i64 as f32 / capacity as i64 as f32).min(1.0);
        self.all[resource].room = room;
        self.all[resource].crowding = (fill * fill * 255.0) as u16;
        if before >= 0 && room >= 0 {
            return;
        }
        self.strain += self.strain_at(resource, room) - self.strain_at(resource, before);
        self.excess += u128::from(room.min(0).unsigned_abs());
        self.excess -= u128::from(before.min(0).unsigned_abs());
        if before >= 0 {
            self.position[resource] = self.overloaded.len() as u32;
            self.overloaded.push(resource);
        } else if room >= 0 {
            let position = self.position[resource];
            self.overloaded.swap_remove(position as usize);
            if let Some(&moved) = self.overloaded.get(position as usize) {
                self.position[moved] = position;
            } else if self.overloaded.is_empty() {
                self.strain = 0.0;
            }
        }
    }

    /// Multiplies the weights of the overloaded by `rise`, and all by `fall`. Returns the work done.
    pub fn reweigh(&mut self, rise: f32, fall: f32) -> usize {
        for &resource in &self.overloaded {
            let weight = &mut self.all[resource].weight;
            if *weight == BASE_WEIGHT {
                self.raised.push(resource);
            }
            *weight = (*weight * rise).min(MAX_WEIGHT);
        }
        self.raised.retain(|&resource| {
            let weight = &mut self.all[resource].weight;
            *weight = (*weight * fall).max(BASE_WEIGHT);
            *weight > BASE_WEIGHT
        });
        let strains = self.overloaded.iter().map(|&it| self.strain_at(it, self.all[it].room));
        self.strain = strains.sum();
        self.raised.len() / 4 + self.overloaded.len()
    }
}
